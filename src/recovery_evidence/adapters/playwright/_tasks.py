"""Calls that must run to their end, even after we have stopped waiting for them."""

import asyncio
from collections.abc import Awaitable
from typing import Any

_unfinished: set[asyncio.Future[Any]] = set()  # a loop holds its tasks only weakly


def start(call: Awaitable[Any]) -> asyncio.Future[Any]:
    task = asyncio.ensure_future(call)
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    task.add_done_callback(has_failed)  # reads the error, which asyncio would otherwise log
    return task


def has_failed(task: asyncio.Future[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)
