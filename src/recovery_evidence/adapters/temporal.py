"""Has Temporal wait, retry or give up as the journal says. Needs the `temporal` extra."""

from datetime import timedelta
from functools import partial
from typing import Any

from typing_extensions import override

from .. import wire
from .._extras import needs_extra
from ..recording import Journal, JournalError
from ..recording._for_engines import off_the_loop
from ._engines import Action, Answer, Judge, On, concerns_a_journal

with needs_extra("temporal"):
    from temporalio.exceptions import ApplicationError, CancelledError
    from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

__all__ = ["interceptor"]


def interceptor(journal: Journal, on: On = Exception) -> Interceptor:
    """For `Worker(interceptors=[...])`, whose activities gate their effects with this journal.

    An activity that has to wait is retried when the lease ends. A failure that left its operation
    ready is retried if `on` agrees, as for `retry_if`. Any other refusal is non-retryable, and its
    details hold the operation's evidence, if there is any, in the wire form.
    """
    return _Interceptor(Judge(journal, on))


class _Interceptor(Interceptor):
    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    @override
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next, self._judge)


class _Inbound(ActivityInboundInterceptor):
    """Runs on the worker's event loop, also for a sync activity."""

    def __init__(self, next: ActivityInboundInterceptor, judge: Judge) -> None:
        super().__init__(next)
        self._judge = judge

    @override
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        try:
            return await super().execute_activity(input)
        except Exception as error:
            # The cancellation of a sync activity is an `Exception`, and Temporal must see it.
            if isinstance(error, CancelledError) or not concerns_a_journal(error):
                raise
            try:
                answer = await off_the_loop(self._judge.journal, partial(self._judge.answer, error))
            except JournalError as trouble:
                answer = Answer(Action.WAIT, trouble)
            if answer.action in (Action.LEAVE, Action.RETRY):
                raise
            raise _as_failure(answer) from error


def _as_failure(answer: Answer) -> ApplicationError:
    error = answer.error
    message, kind = str(error), type(error).__name__
    details = [] if answer.evidence is None else [wire.to_dict(answer.evidence)]
    if isinstance(error, ApplicationError):  # the activity's own, which its workflow may know
        message, kind, details = error.message, error.type or kind, list(error.details)
    seconds = answer.lease_left_seconds
    return ApplicationError(
        message,
        *details,
        type=kind,
        non_retryable=answer.action is Action.FAIL,
        next_retry_delay=timedelta(seconds=seconds) if seconds else None,
    )
