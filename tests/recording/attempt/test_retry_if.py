import asyncio
import concurrent.futures
import pickle
from contextlib import suppress

import attrs
import pytest

from recovery_evidence.recording import MemoryJournal, WithdrawnError, manual
from recovery_evidence.recording._attempt import exceptions
from recovery_evidence.recording._core import machine
from tests.support.journals import READY, Worker, events, fail, resolve


def wrapped(cause, error=None):
    error = error or RuntimeError()
    error.__cause__ = cause
    return error


def test_retry_if_is_true_only_for_the_exception_that_left_its_operation_ready(journal, operation):
    may_retry = journal.retry_if()
    first = fail(operation, marked=False)
    assert may_retry(first) is True
    assert may_retry(OSError("secret")) is False
    assert MemoryJournal().retry_if()(first) is False
    second = fail(operation, marked=True)
    assert (may_retry(first), may_retry(second)) == (False, False)
    resolve(operation, committed=False, attempt=2)
    assert (may_retry(first), may_retry(second)) == (False, True)
    Worker(operation)
    assert may_retry(second) is False


def test_retry_if_follows_an_explicit_cause_but_not_a_mere_context(journal, operation):
    error, bystander = fail(operation, marked=False), RuntimeError()
    bystander.__context__ = error
    assert journal.retry_if()(wrapped(error)) is True
    assert journal.retry_if()(bystander) is False


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("same_journal", [False, True])
def test_retry_if_goes_by_the_outermost_attempt_that_the_error_ended(journal, wrap, same_journal):
    outer = (journal if same_journal else MemoryJournal()).operation("outer")
    with pytest.raises((OSError, RuntimeError)) as caught, outer.attempt():
        error = fail(journal.operation("inner"), marked=False)
        assert journal.retry_if()(error) is True
        raise wrapped(error) if wrap else error
    assert journal.retry_if()(caught.value) is False


@pytest.mark.parametrize(
    "cls",
    [
        asyncio.CancelledError,
        KeyboardInterrupt,
        SystemExit,
        concurrent.futures.CancelledError,
        WithdrawnError,
    ],
)
def test_retry_if_is_never_true_for_a_cancellation_or_a_refusal(journal, operation, cls):
    error = fail(operation, marked=False, error=cls())
    assert operation.state is READY
    for on in (BaseException, lambda _: True):
        assert journal.retry_if(on)(error) is journal.retry_if(on)(wrapped(error)) is False


def test_types_and_hooks_can_only_narrow_what_retry_if_allows(journal, operation):
    error, asked = fail(operation, marked=False), []
    assert journal.retry_if((KeyError, OSError))(error) is True
    assert journal.retry_if(KeyError)(error) is journal.retry_if(lambda _: False)(error) is False
    hook = journal.retry_if(lambda seen: asked.append(seen) is None)
    assert (hook(error), hook(fail(operation, marked=True))) == (True, False)
    assert asked == [error]


@pytest.mark.parametrize(
    ("hook", "raised"),
    [
        (lambda error: error.nope, AttributeError),
        (lambda _: 0, TypeError),
        (lambda _: None, TypeError),
    ],
)
def test_the_error_of_a_retry_if_hook_is_raised_chained_and_is_stored(
    journal, operation, hook, raised
):
    error = fail(operation, marked=False)
    with pytest.raises(raised) as caught:
        journal.retry_if(hook)(error)
    assert caught.value.__cause__ is error
    assert [cause.name for cause in operation.evidence.causes] == ["OSError", raised.__name__]
    note = operation.history[0].notes[-1]
    assert (note.event, note.evidence) == ("hook_failed", operation.evidence)


def test_a_hooks_errors_stop_at_16_causes_and_never_land_on_a_later_attempt(journal, operation):
    error = fail(operation, marked=False)
    for _ in range(20):
        with suppress(TypeError):
            journal.retry_if(lambda _: None)(error)
    assert len(operation.evidence.causes) == 16
    with suppress(TypeError):
        journal.retry_if(lambda _: fail(operation, marked=False))(error)
    assert events(operation)[1] == ["started", "interrupted"]


@pytest.mark.parametrize("on", [None, "OSError", int, (OSError, 3), OSError()])
def test_retry_if_takes_only_exception_types_or_a_hook(journal, on):
    with pytest.raises(TypeError, match="^on: expected"):
        journal.retry_if(on)


def test_retry_if_knows_the_attempt_of_a_frozen_or_pickled_exception(journal, operation):
    @attrs.frozen
    class Frozen(Exception):
        code: int

    with pytest.raises(Frozen) as caught, operation.attempt(manual):
        raise Frozen(1)
    assert journal.retry_if()(caught.value)
    assert journal.retry_if()(pickle.loads(pickle.dumps(fail(operation, marked=False))))


def test_an_exception_shared_with_a_quarantined_operation_is_not_retried(journal):
    error = fail(journal.operation("held"), marked=True)
    fail(journal.operation("ready"), marked=False, error=error)
    assert journal.retry_if()(error) is False


def test_an_error_that_ends_a_block_twice_over_names_its_attempt_once(operation, monkeypatch):
    error, real = OSError(), machine.end

    def cut_short(*_):
        monkeypatch.setattr(machine, "end", real)
        raise KeyError

    monkeypatch.setattr(machine, "end", cut_short)
    with pytest.raises(KeyError):
        fail(operation, marked=False, error=error)
    assert (operation.state, len(exceptions.links(error))) == (READY, 1)


def test_a_hook_that_raises_the_error_again_is_not_its_own_cause(journal, operation):
    def hook(error):
        raise error

    error = fail(operation, marked=False)
    with pytest.raises(type(error)):
        journal.retry_if(hook)(error)
    assert error.__cause__ is None
