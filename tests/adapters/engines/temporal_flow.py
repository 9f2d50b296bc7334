"""The tests' workflow, in a worker that no fault kills. Its argument is the server's address."""

import asyncio
import sys
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker


@workflow.defn(name="order", sandboxed=False)  # the example covers the sandbox
class Order:
    @workflow.run
    async def run(
        self, queue: str, kind: str, args: list[str], tries: int, seconds: float, in_all: float
    ) -> str:
        pause = timedelta(seconds=0.2)
        return await workflow.execute_activity(
            kind,
            args=args,
            task_queue=queue,
            start_to_close_timeout=timedelta(seconds=seconds),
            schedule_to_close_timeout=timedelta(seconds=in_all) if in_all else None,
            retry_policy=RetryPolicy(pause, maximum_interval=2 * pause, maximum_attempts=tries),
        )


async def main(address):
    client = await Client.connect(address)
    # Debug mode lets a workflow task take over two seconds, as it may on a busy machine.
    await Worker(client, task_queue="workflows", workflows=[Order], debug_mode=True).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
