"""The predicate that retry libraries ask."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ... import Cause
from ..._util.checks import wrong_type
from .._core import machine
from .._core.model import OperationState
from .._errors import AttemptRefusedError, JournalError
from .._storage.recorder import Recorder, Source, logger
from .._threads import on_event_loop
from . import exceptions
from .exceptions import Links

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]
Hook = Callable[[Exception], bool]


def make_predicate(source: Source, on: ErrorTypes | Hook) -> Callable[[BaseException], bool]:
    hook, named = as_hook(on), _named_types(on)

    def may_retry(error: BaseException) -> bool:
        if not isinstance(error, BaseException):
            raise TypeError(
                f"expected an exception, got {type(error).__name__}; with tenacity, "
                "write retry=tenacity.retry_if_exception(journal.retry_if(...))"
            )
        judged, links = _find_links(error, named)
        if not links:
            return False
        try:
            recorder = source.current()
            if not _is_ready(recorder, links):
                return False
        except JournalError as trouble:
            logger.error("operation %r is not retried: %s", links[-1][0], trouble)
            return False
        if isinstance(error, named):
            return True
        try:
            answer = hook(judged)
            if type(answer) is not bool:
                wrong_type("the retry_if hook's answer", answer, "bool")
        except Exception as failure:
            if failure is error or failure is judged:
                raise
            _keep_hook_failure(recorder, *links[-1], failure)
            raise failure from error
        return answer

    return may_retry


def as_hook(on: ErrorTypes | Hook) -> Callable[[Any], bool]:
    """Check `on`, and give the function that says whether it agrees to retry an error."""
    if not isinstance(on, (type, tuple)):
        if not callable(on):
            wrong_type("on", on, "exception types or a hook")
        return on
    for each in _as_tuple(on):
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise TypeError(f"on: expected exception types or a hook, got {each!r}")
    return partial(_matches, on)


def _as_tuple(types: ErrorTypes) -> tuple[type, ...]:
    return types if isinstance(types, tuple) else (types,)


def _named_types(on: ErrorTypes | Hook) -> tuple[type, ...]:
    """The types that the caller picked. `BaseException` covers everything, so it picks none."""
    types = _as_tuple(on) if isinstance(on, (type, tuple)) else ()
    return tuple(each for each in types if each is not BaseException)


def _matches(types: ErrorTypes, error: BaseException) -> bool:
    member = exceptions.only_member(error)
    return isinstance(error, types) or (member is not error and _matches(types, member))


def _find_links(error: BaseException, named: tuple[type, ...]) -> tuple[BaseException, Links]:
    """The exception to show to `on`, and the attempts that it ended."""
    reading = exceptions.read(error, set())
    ended = reading.ended
    if ended is not error and (only := exceptions.only_member(error)) is not error:
        return _find_links(only, named)
    if not _is_failure(error, named):
        return error, ()
    # One wrapper is looked through: a timeout around the attempt, or an explicit `raise ... from`.
    is_timeout = len(reading.wrappers) == 1 and reading.is_timeout
    if ended is not None and (ended is error or is_timeout):
        return error, exceptions.links(ended)
    if (cause := error.__cause__) is not None and _is_failure(cause, named):
        return error, exceptions.links(cause)
    return error, ()


def _is_failure(error: BaseException, named: tuple[type, ...]) -> bool:
    """Some time limits, such as gevent's, are no `Exception`. They count if they were named."""
    if exceptions.asks_to_stop(error):
        return False
    if isinstance(error, AttemptRefusedError):
        # A refusal is final, unless `once` has freed the operation since. That happens when a
        # repeated request was refused, and `void` then cancelled the first one.
        return exceptions.was_freed(error)
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, Exception):
        return False  # it may hold a cancellation
    return isinstance(error, (Exception, *named))


def _is_ready(recorder: Recorder, links: Links) -> bool:
    *others, last = [recorder.state_after(name, token) for name, token in links]
    # Several tasks that await one future get the same exception, so it can end unrelated attempts.
    # We cannot tell which task is asking, and so a quarantine of any of them forbids the retry.
    return last is OperationState.READY and OperationState.QUARANTINED not in others


def _keep_hook_failure(recorder: Recorder, name: str, token: int, failure: Exception) -> None:
    cause = Cause.from_exception(failure, describe=recorder.describe)
    store = partial(_store_cause, recorder, name, token, cause)
    if recorder.threads and on_event_loop():
        recorder.threads.submit(store)
    else:
        store()


def _store_cause(recorder: Recorder, name: str, token: int, cause: Cause) -> None:
    try:
        recorder.take(name, lambda stored: machine.add_cause(stored.record, token, cause))
    except JournalError as trouble:
        logger.error("a hook's error was not stored for operation %r: %s", name, trouble)
