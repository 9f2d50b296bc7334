"""What a logging handler sends is no part of the attempt that happened to log."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._context import call_unseen
from ..wrapper import Library


def _handle(handle: Callable[..., Any], handler: object, /, *arguments: Any, **options: Any) -> Any:
    return call_unseen(partial(handle, *arguments, **options))


LIBRARIES = [Library("logging", {"Handler.handle": _handle})]
