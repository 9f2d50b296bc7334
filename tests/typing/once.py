"""Never run. Both checkers must need every ignore below, and report nothing else."""

from typing import Any, assert_type

from recovery_evidence.recording import Found, Journal, MemoryJournal, Snapshot, manual

journal: Journal = MemoryJournal()


def name(order: int) -> str:
    return f"charge-{order}"


def find(held: Snapshot, order: int) -> Found[str] | None: ...
def void(held: Snapshot, order: int) -> bool:
    return False


async def afind(held: Snapshot, order: int) -> Found[str] | None: ...
async def avoid(held: Snapshot, order: int) -> bool:
    return False


def charge(order: int) -> str:
    return "ch_1"


async def acharge(order: int) -> str:
    return "ch_1"


def with_note(order: int, *, note: str = "") -> str:
    return note


def nothing() -> None: ...


bare = journal.once(lambda o: f"charge-{o}", manual)(charge)
named = journal.once(name)(charge)
hooked = journal.once(lambda o: f"charge-{o}", lease=60, find=find, void=void)(charge)
by_lambdas = journal.once(name, find=lambda _, order: None, void=lambda _, order: True)(charge)
found_by_lambda = journal.once(name, find=lambda _, order: Found("a") if order else None)(charge)
mixed = journal.once(name, find=find, void=lambda held, order: True)(charge)
noted = journal.once(lambda order, **_: str(order))(with_note)
assert_type(bare(order=1), str)
assert_type(named(order=1), str)
assert_type(hooked(order=1), str)
assert_type(by_lambdas(order=1), str)
assert_type(found_by_lambda(order=1), str)
assert_type(mixed(order=1), str)
assert_type(noted(1, note="a"), str)
assert_type(journal.once(lambda: "a")(nothing)(), None)
bare("1")  # type: ignore
named("1")  # type: ignore
hooked("1")  # type: ignore
by_lambdas(1, 2)  # type: ignore
found_by_lambda()  # type: ignore
noted(1, note=2)  # type: ignore


async def awaited() -> None:
    assert_type(await journal.once(lambda o: str(o))(acharge)(1), str)
    assert_type(await journal.once(name, find=find, void=void)(acharge)(1), str)
    assert_type(await journal.once(name, find=find, void=avoid)(acharge)(1), str)
    assert_type(await journal.once(name, find=afind, void=avoid)(acharge)(order=1), str)
    await journal.once(name, find=afind)(acharge)("1")  # type: ignore


class Till:
    @journal.once(lambda self, order: str(order))
    def charge(self, order: int) -> str:
        return "ch_1"


def find_any(held: Snapshot, order: dict[str, Any]) -> Found[dict[str, Any]] | None: ...


@journal.once(lambda order: order["id"], find=find_any, void=lambda held, order: True)
def loose(order: dict[str, Any]) -> dict[str, Any]:
    return order


assert_type(loose({}), dict[str, Any])
loose(1)  # type: ignore
assert_type(Till().charge(1), str)
Till().charge("1")  # type: ignore


def find_by_bytes(held: Snapshot, order: bytes) -> Found[str] | None: ...
def find_a_number(held: Snapshot, order: int) -> Found[int] | None: ...
def find_bare(held: Snapshot, order: int) -> str | None: ...
def find_without_arguments(held: Snapshot) -> Found[str] | None: ...
def void_by_bytes(held: Snapshot, order: bytes) -> bool:
    return False


journal.once(17)  # type: ignore
journal.once("{order}", intent=17)  # type: ignore
journal.once("{order}", amendable="yes")  # type: ignore
journal.once("{order}", find=find_a_number)(charge)  # type: ignore
journal.once(name, find=find_by_bytes)(charge)  # type: ignore
journal.once(name, find=find_a_number)(charge)  # type: ignore
journal.once(name, find=find_a_number)(acharge)  # type: ignore
journal.once(name, find=find_bare)(charge)  # type: ignore
journal.once(name, find=find_without_arguments)(charge)  # type: ignore
journal.once(name, find=find, void=void_by_bytes)(charge)  # type: ignore
journal.once(name, find=find, void=find)(charge)  # type: ignore
journal.once(name, void=void)(charge)  # type: ignore
journal.once(name, find=afind)(charge)  # type: ignore
