"""Has Celery wait, retry or give up as the journal says. Needs the `celery` extra."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from .._util.bounds import MAX_COUNTDOWN_SECONDS, MAX_WAITS
from .._util.extras import needs_extra
from ..recording import Journal
from ._engines import Judge, Move, On, Ruling

with needs_extra("celery"):
    from celery import Task
    from celery.exceptions import Reject, Retry, TaskPredicate
    from celery.utils.time import get_exponential_backoff_interval

__all__ = ["task_class"]


_WAITS = "recovery_evidence_waits"  # a message header that counts how often the task was put off
_FINAL = "_recovery_evidence_final"  # the request's attribute for an error that must not be retried


def task_class(journal: Journal, on: On = Exception) -> type[Task]:
    """Make a base class for Celery tasks that gate their effects with a journal.

    A task that meets a running attempt, or a journal that cannot be reached, is delivered again
    later, without using up its `max_retries`. A failure that left its operation ready is retried
    by the task's own settings, if `on` agrees. Any other refusal, such as a quarantine, fails the
    task once. Errors that have nothing to do with the journal are left to Celery.

    A task fails after 400 waits, of which a lease of any length is one. An eager task cannot wait,
    and fails at once. A caller of `.get()` must have imported `recovery_evidence.recording`, to get
    a refusal back with its type.

    Args:
        journal: The journal that gates the tasks' effects. A `DeferredJournal` is not opened here.
        on: Which safe failures are worth a retry: exception types, or a function that takes the
            exception and gives a bool, as for `Journal.retry_if`.

    Returns:
        A subclass of `celery.Task`, to pass as `base` to `@app.task`.

    Raises:
        TypeError: `journal` is not a journal, or `on` is neither exception types nor a function.

    Example:
        >>> from celery import Celery
        >>> from recovery_evidence.adapters.celery import task_class
        >>> from recovery_evidence.recording import MemoryJournal
        >>> journal, app = MemoryJournal(), Celery(broker="memory://", set_as_current=False)
        >>> @app.task(base=task_class(journal), acks_late=True, shared=False)
        ... @journal.once("charge-{order}", lease=60)
        ... def charge(order: int) -> str:
        ...     print("charging")
        ...     return "ch_1"
        >>> [charge.apply((17,)).get() for _ in range(2)]
        charging
        ['ch_1', 'ch_1']
    """
    judge = Judge(journal, on)

    class JournalTask(Task):  # type: ignore[misc]
        run: Callable[..., Any]

        def __init__(self) -> None:
            super().__init__()
            # Celery puts `autoretry_for` around `run` after this, so we see each error first.
            self.run = _guard(self, self.run, judge)

        def retry(
            self, args: Any = None, kwargs: Any = None, exc: Any = None, *more: Any, **options: Any
        ) -> Any:
            if exc is not None and exc is self.request.get(_FINAL):
                raise exc
            return super().retry(args, kwargs, exc, *more, **options)

    return JournalTask


def _guard(task: Task, run: Callable[..., Any], judge: Judge) -> Callable[..., Any]:
    @wraps(run)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return run(*arguments, **keywords)
        except TaskPredicate:  # the task has told Celery what to do, as with `self.retry()`
            raise
        except Exception as error:
            if task.request.called_directly:
                raise
            ruling = judge.ruling(error)
            if ruling.move is Move.LEAVE:
                raise
            if ruling.move is Move.RETRY:
                _retry(task, error)
            if ruling.move is Move.WAIT:
                _put_off(task, ruling)
            _fail(task, ruling.error)

    return guarded


def _retry(task: Task, error: Exception) -> NoReturn:
    """Retry with the settings, and their defaults, that `autoretry_for` would use."""
    if isinstance(error, tuple(getattr(task, "dont_autoretry_for", ()))):
        raise error
    options = dict(getattr(task, "retry_kwargs", {}))
    if backoff := getattr(task, "retry_backoff", False):
        options["countdown"] = get_exponential_backoff_interval(
            factor=max(1, int(backoff)),
            retries=task.request.retries,
            maximum=int(getattr(task, "retry_backoff_max", 600)),
            full_jitter=getattr(task, "retry_jitter", True),
        )
    raise task.retry(exc=error, **options)


def _put_off(task: Task, ruling: Ruling) -> NoReturn:
    """Send the task again for later, as `task.retry` does, but leave its `max_retries` alone."""
    headers = task.request.as_execution_options()["headers"] or {}
    waits = headers.get(_WAITS, 0)
    if waits >= MAX_WAITS or task.request.is_eager:  # an eager task has no queue to wait in
        _fail(task, ruling.error)
    seconds = min(max(ruling.lease_left_seconds, 2.0**waits), _longest_pause_seconds(task))
    # A long lease takes many pauses, but it is sure to end, so only the last of them counts.
    if seconds >= ruling.lease_left_seconds:
        waits += 1
    again = task.signature_from_request(countdown=seconds, headers=headers | {_WAITS: waits})
    try:
        again.apply_async()
    except Exception as trouble:
        _fail(task, Reject(trouble, requeue=task.acks_late))
    raise Retry(exc=ruling.error, when=seconds, sig=again)


def _longest_pause_seconds(task: Task) -> float:
    """A worker holds a message unacknowledged during its countdown.

    If that outlasts the broker's visibility timeout, the broker delivers the message again. Both
    copies then succeed, and each of them starts the next task of a chain.
    """
    timeout_seconds = (task.app.conf.broker_transport_options or {}).get("visibility_timeout")
    return min(MAX_COUNTDOWN_SECONDS, float(timeout_seconds or math.inf) / 2)


def _fail(task: Task, error: BaseException) -> NoReturn:
    setattr(task.request, _FINAL, error)
    raise error
