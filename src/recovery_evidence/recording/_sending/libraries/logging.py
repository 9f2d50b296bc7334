"""What a logging handler sends is no part of the attempt that happened to log."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from ..._context import call_unseen, unseen_context
from ..wrapper import Handler, Library, make_wrapper


def _handle(handle: Callable[..., Any], handler: object, /, *arguments: Any, **options: Any) -> Any:
    return call_unseen(partial(handle, *arguments, **options))


class _WithoutFrames:
    """loguru's handler finds a line's origin by counting frames, so none of ours may lie between.

    `partial` and `Context.run` are written in C, and make no frame.
    """

    def __init__(self, theirs: Any, handler: Handler) -> None:
        self._wrapper = make_wrapper(theirs, handler)

    def __get__(self, handler: object, owner: type | None = None) -> Any:
        theirs = self._wrapper._wraps
        if handler is None or type(theirs) is not FunctionType:
            return self._wrapper.__get__(handler, owner)
        return partial(unseen_context().run, theirs, handler)


LIBRARIES = [Library("logging", {"Handler.handle": _handle}, make_wrapper=_WithoutFrames)]
