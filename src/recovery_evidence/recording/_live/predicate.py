"""The predicate that retry libraries ask."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ... import Cause
from ..._checks import wrong_type
from .._core import machine
from .._core.model import OperationState
from .._errors import AttemptRefusedError, JournalError
from .._recorder import Recorder, logger
from .._threads import on_event_loop
from . import raised

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]
Hook = Callable[[Exception], bool]
_Links = tuple[tuple[str, int], ...]


def make_predicate(recorder: Recorder, on: ErrorTypes | Hook) -> Callable[[BaseException], bool]:
    hook, named = _read_on(on)

    def may_retry(error: BaseException) -> bool:
        if not isinstance(error, BaseException):
            raise TypeError(
                f"expected an exception, got {type(error).__name__}; with tenacity, "
                "write retry=tenacity.retry_if_exception(journal.retry_if(...))"
            )
        judged, links = _find_links(error, named)
        if not links or not _is_ready(recorder, links):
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


def _read_on(on: ErrorTypes | Hook) -> tuple[Callable[[Any], bool], tuple[type, ...]]:
    """The hook to ask, and the types that the caller named. `BaseException` names nothing."""
    if not isinstance(on, (type, tuple)):
        if not callable(on):
            wrong_type("on", on, "exception types or a hook")
        return on, ()
    types: tuple[type, ...] = on if isinstance(on, tuple) else (on,)
    for each in types:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise TypeError(f"on: expected exception types or a hook, got {each!r}")
    named = tuple(each for each in types if each is not BaseException)
    return partial(raised.matches, types), named


def _find_links(error: BaseException, named: tuple[type, ...]) -> tuple[BaseException, _Links]:
    """The exception to show to `on`, and the attempts that it ended."""
    if (links := raised.links(error)) or (only := raised.only_member(error)) is error:
        if not _is_failure(error, named):
            return error, ()
        return error, links or _links_of_cause(error, named)
    return _find_links(only, named)  # a task group wraps even a single error


def _is_failure(error: BaseException, named: tuple[type, ...]) -> bool:
    """Some time limits, such as gevent's, are no `Exception`. They count if they were named."""
    if raised.asks_to_stop(error):
        return False
    if isinstance(error, AttemptRefusedError):
        return raised.was_freed(error)  # such as a refused repeat, whose first request is void
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, Exception):
        return False  # it may hold a cancellation
    return isinstance(error, (Exception, *named))


def _links_of_cause(error: BaseException, named: tuple[type, ...]) -> _Links:
    cause = error.__cause__
    if cause is not None and _is_failure(cause, named):
        return raised.links(cause)
    cancellation = raised.cancellation_behind(error)
    return () if cancellation is None else raised.links(cancellation)


def _is_ready(recorder: Recorder, links: _Links) -> bool:
    try:
        *others, last = [recorder.state_after(name, token) for name, token in links]
    except JournalError as trouble:
        logger.error("operation %r is not retried: %s", links[-1][0], trouble)
        return False
    # Tasks that await one future share its exception, and we cannot tell whose loop is asking.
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
