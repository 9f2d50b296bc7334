"""Work that an attempt hands to a thread, a thread pool or a fork."""

import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..._attempt.attempt import latest_cover
from ..._context import call_outside_attempts, innermost
from ..places import find_place, job_place, place_thread
from ..wrapper import Library

# These threads wait for jobs, and run each one in the context of the task that brought it.
_CONTEXT_CARRYING_WORKERS = ("anyio._backends._asyncio", "trio._core._thread_cache")


def _start(start: Callable[[], None], thread: threading.Thread) -> None:
    place = find_place()
    work = getattr(thread, "_target", None) or thread
    if place is None or getattr(work, "__module__", None) in _CONTEXT_CARRYING_WORKERS:
        return start()
    place_thread(thread, place)
    return call_outside_attempts(start)  # Python can be set to copy the context into a thread


def _submit(submit: Callable[..., Any], pool: object, /, *arguments: Any, **options: Any) -> Any:
    """A pool's threads serve whoever comes next, so it is the job that belongs to the attempt."""
    place, interpreters = find_place(), sys.modules.get("concurrent.futures.interpreter")
    is_unreachable = interpreters and isinstance(pool, interpreters.InterpreterPoolExecutor)
    if place is None or is_unreachable or not arguments:
        return submit(*arguments, **options)
    # asgiref copies a job's context back to its caller, who would keep a `job_place` for good.
    beside = place if innermost.get() is None else None
    values = {innermost: innermost.get(), latest_cover: latest_cover.get(), job_place: beside}
    job = partial(_run_job, values, partial(arguments[0], *arguments[1:], **options))
    return call_outside_attempts(submit, job)


def _run_job(values: dict[ContextVar[Any], object], job: Callable[[], Any]) -> Any:
    tokens = [variable.set(value) for variable, value in values.items()]
    try:
        return job()
    finally:
        for token in tokens:
            token.var.reset(token)


def _before_fork() -> None:
    """We see nothing of what the child sends, so the attempt can no longer be retried."""
    if (place := find_place()) is not None and not place.ledger.owner.has_ended:
        place.ledger.owner.note_unmarked_effect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)

LIBRARIES = [
    Library("threading", {"Thread.start": _start}),
    Library("concurrent.futures.thread", {"ThreadPoolExecutor.submit": _submit}),
]
