"""What recording reads from an exception, and the one thing that it writes on one."""

from collections.abc import Callable

from .. import InterruptionKind

Describe = Callable[[BaseException], str | None]

# The link lives on the exception, so that a journal holds on to no exception or frame.
_LINK = "_recovery_evidence_attempt"


def is_cancellation(error: BaseException) -> bool:
    """Ctrl-C, and the cancellation of asyncio, trio and greenlets: none is an `Exception`."""
    return not isinstance(error, (Exception, SystemExit))


def kind_of(error: BaseException) -> InterruptionKind:
    if is_cancellation(error):
        return InterruptionKind.CANCELLED
    return InterruptionKind.TIMEOUT if isinstance(error, TimeoutError) else InterruptionKind.ERROR


def link(error: BaseException, name: str, token: int) -> None:
    """Note the attempt that `error` ended. An outer attempt overwrites an inner one."""
    vars(error)[_LINK] = (name, token)


def linked(error: BaseException) -> tuple[str, int] | None:
    return vars(error).get(_LINK)
