"""Has Celery wait, retry or give up as the journal says. Needs the `celery` extra."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from .._bounds import MAX_REDELIVERIES, MAX_REDELIVERY_PAUSE_SECONDS
from .._extras import needs_extra
from ..recording import Journal
from ._engines import Action, Answer, Judge, On

with needs_extra("celery"):
    from celery import Task
    from celery.exceptions import Reject, Retry, TaskPredicate
    from celery.utils.time import get_exponential_backoff_interval

__all__ = ["task_class"]

_WAITS = "recovery_evidence_waits"  # a header: how often the task has been put off
_FINAL = "_recovery_evidence_final"  # on the request: the error that must not be retried


def task_class(journal: Journal, on: On = Exception) -> type[Task]:
    """A base for `@app.task(base=...)`, for tasks that gate their effects with this journal.

    A task that has to wait is delivered again, without using up `max_retries`. A failure that left
    its operation ready is retried if `on` agrees, as for `retry_if`. Any other refusal is final.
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
            answer = judge.answer(error)
            if answer.action is Action.LEAVE:
                raise
            if answer.action is Action.RETRY:
                _retry(task, error)
            if answer.action is Action.WAIT:
                _put_off(task, answer)
            _fail(task, answer.error)

    return guarded


def _retry(task: Task, error: Exception) -> NoReturn:
    """With the settings, and their defaults, that `autoretry_for` would use."""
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


def _put_off(task: Task, answer: Answer) -> NoReturn:
    """Like `task.retry`, but on a count of our own."""
    headers = task.request.as_execution_options()["headers"] or {}
    waits = headers.get(_WAITS, 0)
    if waits >= MAX_REDELIVERIES or task.request.is_eager:  # an eager task has no queue to wait in
        _fail(task, answer.error)
    seconds = max(answer.lease_left_seconds, min(2.0**waits, MAX_REDELIVERY_PAUSE_SECONDS))
    again = task.signature_from_request(countdown=seconds, headers=headers | {_WAITS: waits + 1})
    try:
        again.apply_async()
    except Exception as trouble:
        _fail(task, Reject(trouble, requeue=task.acks_late))
    raise Retry(exc=answer.error, when=seconds, sig=again)


def _fail(task: Task, error: BaseException) -> NoReturn:
    setattr(task.request, _FINAL, error)
    raise error
