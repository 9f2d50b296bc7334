"""The warning for two functions that use one name."""

from functools import partial

import pytest

from recovery_evidence.recording import (
    AlreadyCompletedError,
    Found,
    MemoryJournal,
    SqliteJournal,
    manual,
)
from recovery_evidence.recording._once import users
from tests.support.journals import succeed


def charge(order) -> str:
    return "ch_1"


def send_mail(order) -> None:
    pytest.fail("a completed name ran")


def count(order) -> int:
    pytest.fail("a completed name ran")


def lose_the_reply(order) -> str:
    raise ConnectionResetError


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if "name of its own" in each.getMessage()]


def test_a_replay_for_another_function_warns_with_both_names(journal, caplog):
    journal.once("order-{order}")(charge)(17)
    assert journal.once("order-{order}")(send_mail)(17) is None
    [warning] = warnings(caplog)
    assert all(each in warning for each in ("'order-17'", ".charge", ".send_mail"))


def test_a_shared_name_warns_also_when_the_result_does_not_fit_the_second_function(caplog):
    once = MemoryJournal().once("order-{order}")
    once(charge)(17)
    with pytest.raises(AlreadyCompletedError):
        once(count)(17)
    assert len(warnings(caplog)) == 1


def test_a_shared_name_warns_after_a_lookup_has_completed_it(caplog):
    journal = MemoryJournal()
    journal.once("order-{order}", find=lambda *_: Found("ch_1"))(lose_the_reply)(17)
    journal.once("order-{order}")(send_mail)(17)
    assert ".lose_the_reply" in warnings(caplog)[0]


def test_a_shared_name_warns_across_two_handles_on_one_journal(path, caplog):
    with SqliteJournal(path) as one, SqliteJournal(path) as other:
        one.once("order-{order}")(charge)(17)
        with pytest.raises(AlreadyCompletedError):
            other.once("order-{order}")(partial(send_mail))(17)
    assert ".send_mail" in warnings(caplog)[0]


def test_a_renamed_function_replays_quietly_and_then_counts_as_the_names_user(caplog):
    journal = MemoryJournal()
    succeed(journal.operation("order-17"), "from an earlier release")
    assert journal.once("order-{order}")(charge)(17) == "from an earlier release"
    assert warnings(caplog) == []
    journal.once("order-{order}")(send_mail)(17)
    assert len(warnings(caplog)) == 1


def test_one_def_that_runs_for_each_request_is_one_function(caplog):
    journal = MemoryJournal()
    for _ in range(2):

        @journal.once("order-{order}")
        def charge(order) -> None: ...

        charge(17)
    assert warnings(caplog) == []


def test_one_name_in_two_journals_is_not_shared(caplog):
    one, other = MemoryJournal(), MemoryJournal()
    succeed(other.operation("order-17"))
    one.once("order-{order}")(charge)(17)
    other.once("order-{order}")(send_mail)(17)
    assert warnings(caplog) == []


def test_a_function_that_failed_is_not_taken_for_the_one_that_completed_the_name(caplog):
    journal = MemoryJournal()
    with pytest.raises(ConnectionResetError):
        journal.once("order-{order}", manual)(lose_the_reply)(17)
    gated = journal.once("order-{order}")(charge)
    assert (gated(17), gated(17), warnings(caplog)) == ("ch_1", "ch_1", [])


def test_the_memory_of_names_forgets_the_oldest_at_its_bound(monkeypatch, caplog):
    monkeypatch.setattr(users, "MAX_REMEMBERED_NAMES", 3)
    monkeypatch.setattr(users, "_users", type(users._users)())
    once = MemoryJournal().once("order-{order}")
    for order in range(4):
        once(charge)(order)
    for order in (1, 0):
        once(send_mail)(order)
    assert ["'order-1'" in each for each in warnings(caplog)] == [True]
