"""Never run. Both checkers must need every ignore below, and report nothing else."""

from datetime import timedelta
from typing import assert_type

from pydantic import BaseModel

from recovery_evidence.recording import DeferredJournal, Found, MemoryJournal, Snapshot, manual

journal = DeferredJournal(MemoryJournal)


class Order(BaseModel):
    id: int


class Charge(BaseModel):
    id: str


class Declined(BaseModel):
    reason: str


def find(held: Snapshot, self: "Payments", order: Order, card: str) -> Found[Charge] | None: ...
def void(held: Snapshot, self: "Payments", order: Order, card: str) -> bool:
    return False


async def afind(held: Snapshot, self: "Payments", order: Order) -> Found[Charge] | None: ...
def find_without_self(held: Snapshot, order: Order, card: str) -> Found[Charge] | None: ...
def find_either(held: Snapshot, self: "Payments", order: Order) -> Found[Charge | Declined] | None:
    return Found(Charge(id="ch_1"))


class Payments:
    @journal.once(
        "charge-{order.id}", manual, intent="{card}", amendable=True, find=find, void=void
    )
    def charge(self, order: Order, card: str) -> Charge:
        return Charge(id="ch_1")

    @journal.once("charge-{order.id}", find=afind)
    async def acharge(self, order: Order) -> Charge:
        return Charge(id="ch_1")

    @journal.once("charge-{order.id}", find=find_either)
    def either(self, order: Order) -> Charge | Declined:
        return Declined(reason="no")

    @journal.once("wait-{order.id}")
    def wait(self, order: Order, *, days: int = 1) -> timedelta:
        return timedelta(days)

    @classmethod
    @journal.once("close-{day}")
    def close(cls, day: int) -> int:
        return day

    @staticmethod
    @journal.once("open-{day}")
    def open(day: int) -> int:
        return day


def unfit(self: Payments, order: Order, card: str) -> Charge:
    return Charge(id="ch_1")


payments, order = Payments(), Order(id=17)
assert_type(payments.charge(order, card="visa"), Charge)
assert_type(payments.either(order), Charge | Declined)
assert_type(payments.wait(order, days=2), timedelta)
assert_type(Payments.close(1), int)
assert_type(payments.open(1), int)
payments.charge(order)  # type: ignore
payments.charge(17, "visa")  # type: ignore
payments.wait(order, 2)  # type: ignore
Payments.close("1")  # type: ignore
journal.once("{order.id}", find=find_without_self)(unfit)  # type: ignore


async def awaited() -> None:
    assert_type(await payments.acharge(order), Charge)
    await payments.acharge(17)  # type: ignore


def find_by_kind(held: Snapshot, order: int, kind: str = "post") -> Found[str] | None: ...


def ship(order: int, kind: str = "post") -> str:
    return kind


assert_type(journal.once("{order}/{kind}")(ship)(17), str)
assert_type(journal.once("{order}/{kind}", find=find_by_kind)(ship)(17), str)
