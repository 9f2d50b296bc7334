"""Has Temporal wait, retry or give up as the journal says. Needs the `temporal` extra."""

import math
import time
from datetime import timedelta
from functools import partial
from typing import Any

from typing_extensions import override

from .. import wire
from .._util.bounds import MAX_REDELIVERY_PAUSE_SECONDS
from .._util.extras import needs_extra
from ..recording import Journal, JournalError
from ..recording._internal import off_the_loop
from ._engines import Judge, Move, On, Ruling, concerns_a_journal

with needs_extra("temporal"):
    from temporalio import activity
    from temporalio.exceptions import ApplicationError, CancelledError
    from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

__all__ = ["interceptor"]

_USABLE_SHARE = 0.9  # of an activity's time left; its next try needs the rest to start and to run


def interceptor(journal: Journal, on: On = Exception) -> Interceptor:
    """Make an interceptor for a worker whose activities gate their effects with a journal.

    An activity that meets a running attempt is retried by the end of that attempt's lease, and
    sooner if its retry policy or its schedule-to-close timeout calls for that. A failure that left
    its operation ready is retried by the policy, if `on` agrees. Any other refusal, such as a
    quarantine, becomes a non-retryable `ApplicationError`. Its details hold the operation's
    evidence, if there is any, in the wire form. Cancellations, and errors that have nothing to do
    with the journal, pass untouched.

    Args:
        journal: The journal that gates the activities' effects. A `DeferredJournal` is not opened
            here.
        on: Which safe failures are worth a retry: exception types, or a function that takes the
            exception and gives a bool, as for `Journal.retry_if`.

    Returns:
        An interceptor, to pass in `Worker(interceptors=[...])`.

    Raises:
        TypeError: `journal` is not a journal, or `on` is neither exception types nor a function.

    Example:
        >>> from temporalio.worker import Worker
        >>> from recovery_evidence.adapters.temporal import interceptor
        >>> from recovery_evidence.recording import DeferredJournal, open_journal
        >>> journal = DeferredJournal(lambda: open_journal("/var/lib/shop/payments.db"))
        >>> options = {"task_queue": "shop", "interceptors": [interceptor(journal, on=OSError)]}
        >>> def make_worker(client, activities):
        ...     return Worker(client, activities=activities, **options)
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
        started = time.monotonic()
        try:
            return await super().execute_activity(input)
        except Exception as error:
            # The cancellation of a sync activity is an `Exception`, and Temporal must see it.
            if isinstance(error, CancelledError) or not concerns_a_journal(error):
                raise
            try:
                ruling = await off_the_loop(self._judge.journal, partial(self._judge.ruling, error))
            except JournalError as trouble:
                ruling = Ruling(Move.WAIT, trouble)
            if ruling.move in (Move.LEAVE, Move.RETRY):
                raise
            pause_seconds = 0.0
            if ruling.lease_left_seconds:
                info, ran_seconds = activity.info(), time.monotonic() - started
                pause_seconds = _pause_seconds(ruling.lease_left_seconds, info, ran_seconds)
            raise _as_failure(ruling, pause_seconds) from error


def _pause_seconds(lease_left_seconds: float, info: activity.Info, ran_seconds: float) -> float:
    """When to look again at another worker's attempt, which may finish long before its lease ends.

    Temporal fails an activity at once if its next try would come after its schedule-to-close
    timeout. So a lease's end is waited for only if it comes in time.
    """
    time_left_seconds = math.inf
    if timeout := info.schedule_to_close_timeout:
        waited = info.started_time - info.scheduled_time  # both are on the server's clock
        time_left_seconds = (timeout - waited).total_seconds() - ran_seconds
    ends_in_time = lease_left_seconds < _USABLE_SHARE * time_left_seconds
    longest = lease_left_seconds if ends_in_time else time_left_seconds / 2
    doubling = min(2.0 ** min(info.attempt - 1, 32), MAX_REDELIVERY_PAUSE_SECONDS)
    policy = info.retry_policy
    if policy is not None and policy.maximum_attempts == 0:  # tries are unlimited
        return min(doubling, longest)
    # Each look uses up a try. So look only once, or spread the tries over the time that is left.
    if ends_in_time or policy is None:
        return longest
    tries_left = policy.maximum_attempts - info.attempt
    return min(max(doubling, time_left_seconds * 0.5**tries_left), longest)


def _as_failure(ruling: Ruling, pause_seconds: float) -> ApplicationError:
    error = ruling.error
    message, kind = str(error), type(error).__name__
    details = [] if ruling.evidence is None else [wire.to_dict(ruling.evidence)]
    if isinstance(error, ApplicationError):  # the activity's own, which its workflow may know
        message, kind, details = error.message, error.type or kind, list(error.details)
    return ApplicationError(
        message,
        *details,
        type=kind,
        non_retryable=ruling.move is Move.FAIL,
        next_retry_delay=timedelta(seconds=pause_seconds) if pause_seconds > 0 else None,
    )
