"""The workflow of the tests. It runs in Temporal's sandbox, apart from the activities."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy


@workflow.defn(name="order")
class Order:
    @workflow.run
    async def run(self, activity: str, order: str, way: str, tries: int, seconds: float) -> str:
        pause = timedelta(seconds=0.2)
        return await workflow.execute_activity(
            activity,
            args=[order, way],
            start_to_close_timeout=timedelta(seconds=seconds),
            retry_policy=RetryPolicy(pause, maximum_interval=2 * pause, maximum_attempts=tries),
        )
