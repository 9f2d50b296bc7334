"""Which arguments the hooks of `once` get, and how a hook that cannot take them is reported."""

import asyncio
from functools import wraps

import pytest
import wrapt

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
        (lambda o: f"{o}", [], {"order": 1}, "1"),
        (lambda o, k: f"{o} {k}", [1], {}, "1 post"),
        (lambda o, k, r, *, gift: f"{o} {k} {r} {gift}", [1], {"region": "us"}, "1 post us False"),
        (lambda order, kind, /: f"{order} {kind}", [1], {}, "1 post"),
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
        "{order}", manual, find=lambda held, o, k: Found(f"{o} by {k}"), void=void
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

    with pytest.raises(TypeError, match=r"^name: .*\(self, order=\)"):
        Till().charge(order=1)


def test_a_call_that_lacks_an_argument_is_not_blamed_on_a_hook():
    with pytest.raises(TypeError, match="^missing a required argument: 'order'"):
        MemoryJournal().once(lambda order: "a")(ship)()


def test_a_hook_whose_decorator_supplies_an_argument_is_called_as_it_is():
    def lookup(session, held, order):
        return Found(f"{order} in {session}")

    find = wraps(lookup)(lambda *arguments: lookup("a session", *arguments))
    assert MemoryJournal().once("{order}", find=find)(lose_the_reply)(1) == "1 in a session"


def test_a_hook_whose_decorator_hides_behind_its_signature_is_called_as_it_is():
    @wrapt.decorator
    def with_session(hook, _, arguments, keywords):
        return hook(*arguments, session="a session", **keywords)

    name = with_session(lambda order, session: f"{order} in {session}")
    find = with_session(lambda held, order, session: Found(held.name))
    assert MemoryJournal().once(name, find=find)(lose_the_reply)(1) == "1 in a session"


def test_a_static_method_as_a_hook_gets_the_functions_defaults():
    assert MemoryJournal().once(staticmethod(lambda o, k: f"{o} {k}"))(ship)(1) == "1 post"


def test_a_find_that_lacks_an_optional_parameter_warns_once_and_stops_no_call(caplog):
    gated = MemoryJournal().once("{order}", intent=None, find=lambda held, order: None)(ship)
    assert (gated(1), gated(2, gift=True), gated(3, gift=True)) == ("1", "2", "3")
    [warning] = caplog.messages
    assert warning.startswith("find: a hook with the parameters (held, order) cannot take")
    assert "(snapshot, order, gift=)" in warning


def test_a_decorated_find_that_seems_not_to_fit_gets_one_warning_at_the_first_call(caplog):
    gated = MemoryJournal().once("{order}", find=passing_on(lambda held: None))(ship)
    assert (gated(1), gated(2)) == ("1", "2")
    [warning] = caplog.messages
    assert warning.startswith("find: a hook with the parameters (held) cannot take")
    assert "(snapshot, order)" in warning
