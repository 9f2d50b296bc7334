"""Waiting on the event loop, and calls that must run to their end even after we stop waiting."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

POLL_SECONDS = 0.01

_unfinished: set[asyncio.Future[Any]] = set()  # a loop holds its tasks only weakly


def start(call: Awaitable[Any]) -> asyncio.Future[Any]:
    task = asyncio.ensure_future(call)
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    task.add_done_callback(has_failed)  # reads the error, which asyncio would otherwise log
    return task


def has_failed(task: asyncio.Future[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_SECONDS)


async def until_or(seconds: float, condition: Callable[[], bool]) -> None:
    """Wait for the condition, but for no longer than this."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await until(condition)
