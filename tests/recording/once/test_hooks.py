"""Which arguments the hooks of `once` get, and how a hook that cannot take them is reported."""

import asyncio
from functools import wraps

import pytest

from recovery_evidence.recording import Found, MemoryJournal, manual, require_attempt


def ship(order, kind="post", region="eu", *, gift=False) -> str:
    return require_attempt().id.operation


def lose_the_reply(order, kind="post") -> str:
    attempt = require_attempt()
    assert attempt.reference
    attempt.begin_effect()
    raise ConnectionResetError


def passing_on(hook):
    return wraps(hook)(lambda *arguments, **keywords: hook(*arguments, **keywords))


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "expected"),
    [
        (lambda order, kind: f"{order} {kind}", [1], {}, "1 post"),
        (lambda order, kind: f"{order} {kind}", [], {"order": 1}, "1 post"),
        (lambda order, kind: f"{order} {kind}", [1], {"kind": "air"}, "1 air"),
        (lambda order, region: f"{order} {region}", [1], {}, "1 eu"),
        (lambda order, *, gift: f"{order} {gift}", [1], {}, "1 False"),
        (lambda order, kind, **rest: f"{kind} {rest}", [1], {"gift": 2}, "post {'gift': 2}"),
        (passing_on(lambda order, kind: f"{order} {kind}"), [1], {}, "1 post"),
    ],
)
def test_a_hook_that_needs_the_functions_defaults_gets_them(name, arguments, keywords, expected):
    assert MemoryJournal().once(name)(ship)(*arguments, **keywords) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (lambda *arguments, **keywords: f"{arguments} {keywords}", "(1,) {}"),
        (lambda order, kind="its own": f"{order} {kind}", "1 its own"),
        (str, "1"),
        ("ship-{}".format, "ship-1"),
    ],
)
def test_a_hook_that_fits_the_call_as_spelled_gets_no_default_so_its_names_stay(name, expected):
    assert MemoryJournal().once(name)(ship)(1) == expected


def test_find_and_void_get_the_functions_defaults_after_a_fault():
    asked = []

    def void(held, order, kind):
        asked.append((order, kind))
        return True

    charge = MemoryJournal().once(
        "{order}", manual, find=lambda held, order, kind: Found(f"{order} by {kind}"), void=void
    )
    assert (charge(lose_the_reply)(order=1), asked) == ("1 by post", [(1, "post")])


def test_an_async_find_gets_the_functions_defaults_after_a_fault():
    async def find(held, order, kind):
        return Found(kind)

    @MemoryJournal().once("{order}", find=find)
    async def charge(order, kind="post") -> str:
        raise ConnectionResetError

    assert asyncio.run(charge(1)) == "post"


@pytest.mark.parametrize(
    ("option", "hook", "keywords", "parameter"),
    [
        ("name", lambda order, *, tenant: "a", {}, "tenant"),
        ("name", lambda order: "a", {"kind": "air"}, "kind"),
        ("name", lambda order, region: "a", {"kind": "air"}, "kind"),
        ("intent", lambda: None, {}, "order"),
        ("find", lambda held: None, {}, "order"),
        ("find", lambda order: None, {}, "snapshot"),
        ("find", lambda held, order, kind, region, gift, tenant: None, {}, "tenant"),
        ("void", lambda held: True, {"gift": True}, "gift"),
        ("name", lambda order, prefix="ship": prefix, {"kind": "post"}, "kind"),
        ("name", lambda o, k: "a", {}, "'k'"),
        ("find", lambda held, order: None, {"gift": True}, "gift"),
        ("find", lambda held, kind, order=0: None, {}, "'kind' would get the function's 'order'"),
        ("find", passing_on(lambda held: None), {}, "too many"),
    ],
)
def test_a_hook_that_cannot_take_the_call_is_reported_before_anything_runs(
    option, hook, keywords, parameter
):
    journal = MemoryJournal()
    options = {"name": "{order}", "find": lambda *_, **__: None, option: hook}
    with pytest.raises(TypeError, match=f"^{option}: .*{parameter}"):
        journal.once(**options)(ship)(1, **keywords)
    assert list(journal.operations()) == []


def test_a_name_hook_that_forgets_self_is_never_given_self_as_another_parameter():
    class Till:
        @MemoryJournal().once(lambda order, kind: f"{order} {kind}")
        def charge(self, order, kind="post") -> None: ...

    with pytest.raises(TypeError, match="^name: .*'kind' would get the function's 'order'"):
        Till().charge(1)


def test_a_call_that_lacks_an_argument_is_not_blamed_on_a_hook():
    with pytest.raises(TypeError, match="^missing a required argument: 'order'"):
        MemoryJournal().once(lambda order: "a")(ship)()
