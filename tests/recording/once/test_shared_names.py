"""Two functions never share a name by accident: the second would get the first one's result."""

import asyncio
from functools import partial

import pytest

from recovery_evidence.recording import DeferredJournal, Found, MemoryJournal, SqliteJournal, manual
from recovery_evidence.recording._once import shared_names
from tests.support.journals import succeed


def charge(order) -> str:
    return "ch_1"


async def acharge(order) -> str:
    pytest.fail("a completed name ran")


def send_mail(order, user=None) -> str:
    pytest.fail("a completed name ran")


def lose_the_reply(order) -> str:
    raise ConnectionResetError


def name(order):
    return f"order-{order}"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("order-{order}", "order-{order}"),
        ("order-{order}", "order-{user.id}"),
        ("{order}", "{user}"),
        ("{order.shop}/{order.id}", "{order.shop}/{order.id}"),
    ],
)
def test_templates_that_give_the_same_names_are_refused_at_decoration(first, second):
    journal = DeferredJournal(pytest.fail)
    journal.once(first)(charge)
    with pytest.raises(TypeError, match="^name: send_mail in .* same names as charge in "):
        journal.once(second)(send_mail)


def test_templates_whose_fields_may_tell_the_kind_of_work_are_judged_at_the_replay():
    journal = MemoryJournal()
    journal.once("{order.real}/{order.imag}")(charge)(17)
    with pytest.raises(TypeError, match="'17/0' was completed by charge in "):
        journal.once("{order}/{user}")(send_mail)(17, 0)


@pytest.mark.parametrize("first", [charge, lose_the_reply])
def test_a_name_that_another_function_completed_is_not_replayed(journal, first):
    assert journal.once(name, find=lambda *_: Found("ch_1"))(first)(17) == "ch_1"
    with pytest.raises(TypeError, match=f"by {first.__name__} in .* send_mail in .* did not run"):
        journal.once(name)(send_mail)(17)


def test_a_shared_name_is_noticed_across_two_handles_on_one_journal(path):
    with SqliteJournal(path) as one, SqliteJournal(path) as other:
        one.once("order-{order}")(charge)(17)
        with pytest.raises(TypeError, match="send_mail"):
            other.once("order-{order}")(partial(send_mail))(17)


def test_a_sync_function_and_an_async_one_share_their_names():
    journal = MemoryJournal()
    journal.once("order-{order}")(charge)(17)
    assert asyncio.run(journal.once("order-{order}")(acharge)(17)) == "ch_1"


def test_functions_under_one_decorator_object_share_their_names_each_time_it_is_made():
    journal = MemoryJournal()
    for _ in range(2):
        once = journal.once("order-{order}")
        assert once(charge)(17) == once(send_mail)(17) == "ch_1"


def test_one_def_that_runs_for_each_request_is_one_function():
    journal = MemoryJournal()
    for request in range(2):

        @journal.once("order-{order}")
        def charge(order, request=request) -> int:
            return request

        assert charge(17) == 0


def test_a_renamed_function_replays_what_another_process_completed():
    journal = MemoryJournal()
    succeed(journal.operation("order-17"), "from an earlier release")
    assert journal.once("order-{order}")(charge)(17) == "from an earlier release"


def test_one_name_in_two_journals_is_not_shared():
    one, other = MemoryJournal(), MemoryJournal()
    succeed(other.operation("order-17"), "mail_1")
    one.once("order-{order}")(charge)(17)
    assert other.once("order-{order}")(send_mail)(17) == "mail_1"


def test_a_function_that_failed_is_not_taken_for_the_one_that_completed_the_name():
    journal = MemoryJournal()
    with pytest.raises(ConnectionResetError):
        journal.once(name, manual)(lose_the_reply)(17)
    gated = journal.once(name)(charge)
    assert gated(17) == gated(17) == "ch_1"


def test_the_memory_of_names_forgets_the_oldest_at_its_bound(monkeypatch):
    monkeypatch.setattr(shared_names, "MAX_REMEMBERED_NAMES", 3)
    monkeypatch.setattr(shared_names, "_completed", type(shared_names._completed)())
    journal = MemoryJournal()
    for order in range(4):
        journal.once(name)(charge)(order)
    assert journal.once(name)(send_mail)(0) == "ch_1"
    with pytest.raises(TypeError, match="order-1"):
        journal.once(name)(send_mail)(1)


def test_functions_under_a_decorator_without_wraps_are_told_apart():
    def logged(function):
        return lambda order: function(order)

    journal = MemoryJournal()
    journal.once("order-{order}")(logged(charge))
    with pytest.raises(TypeError, match="around send_mail in .* same names as .*around charge in"):
        journal.once("order-{order}")(logged(send_mail))


def test_a_partial_with_other_data_does_not_get_the_first_ones_result():
    def post(path, order):
        return path

    journal = MemoryJournal()
    assert journal.once("order-{order}")(partial(post, "/charge"))(17) == "/charge"
    assert journal.once("order-{order}")(partial(post, "/charge"))(17) == "/charge"
    with pytest.raises(TypeError, match="was completed by"):
        journal.once("order-{order}")(partial(post, "/mail"))(17)
    assert journal.once("order-{order}", intent=None)(partial(post, "/mail"))(18) == "/mail"
