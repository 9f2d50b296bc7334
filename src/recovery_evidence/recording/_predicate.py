"""The predicate that retry libraries ask."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeGuard

from .. import Cause
from .._checks import wrong_type
from . import _machine, _raised
from ._errors import AttemptRefusedError, JournalError
from ._model import QUARANTINED, READY, OperationState
from ._store import Store, logger, take_step

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]
Hook = Callable[[Exception], bool]
_Links = tuple[tuple[str, int], ...]


def make_predicate(
    store: Store, describe: _raised.Describe | None, on: ErrorTypes | Hook
) -> Callable[[BaseException], bool]:
    hook = _as_hook(on)

    def may_retry(error: BaseException) -> bool:
        if not isinstance(error, BaseException):
            raise TypeError(
                f"expected an exception, got {type(error).__name__}; with tenacity, "
                "write retry=tenacity.retry_if_exception(journal.retry_if(...))"
            )
        if not _is_failure(error):
            return False
        links = _raised.links(error) or _links_of_cause(error)
        if not links or not _is_ready(store, links):
            return False
        try:
            answer = hook(error)
            if type(answer) is not bool:
                wrong_type("the retry_if hook's answer", answer, "bool")
        except Exception as failure:
            if failure is error:
                raise
            name, token = links[-1]
            try:
                cause = Cause.from_exception(failure, describe=describe)
                take_step(store, name, _machine.add_cause, token, cause)
            except JournalError as trouble:
                logger.error("a hook's error was not stored for operation %r: %s", name, trouble)
            raise failure from error
        return answer

    return may_retry


def _as_hook(on: ErrorTypes | Hook) -> Hook:
    if not isinstance(on, (type, tuple)):
        if not callable(on):
            wrong_type("on", on, "exception types or a hook")
        return on
    types: tuple[type, ...] = on if isinstance(on, tuple) else (on,)
    for each in types:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise TypeError(f"on: expected exception types or a hook, got {each!r}")
    return lambda error: isinstance(error, types)


def _is_failure(error: BaseException) -> TypeGuard[Exception]:
    return isinstance(error, Exception) and not isinstance(
        error, (AttemptRefusedError, CancelledError)
    )


def _links_of_cause(error: Exception) -> _Links:
    cause = error.__cause__
    if cause is None:
        return ()
    # asyncio's timeouts cancel the block and then raise TimeoutError: that cancellation is over.
    timed_out = isinstance(error, TimeoutError) and type(cause).__name__ == "CancelledError"
    return _raised.links(cause) if timed_out or _is_failure(cause) else ()


def _is_ready(store: Store, links: _Links) -> bool:
    try:
        *others, last = [_state_after(store, name, token) for name, token in links]
    except JournalError as trouble:
        logger.error("operation %r is not retried: %s", links[-1][0], trouble)
        return False
    # Tasks that await one future share its exception, and we cannot tell whose loop is asking.
    return last is READY and QUARANTINED not in others


def _state_after(store: Store, name: str, token: int) -> OperationState | None:
    """None if that attempt is not the latest."""
    record = store.load(name)
    return record.state if record.claim is not None and record.claim.token == token else None
