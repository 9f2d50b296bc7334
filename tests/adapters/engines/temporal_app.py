"""The tests' worker for activities. Its arguments are the server's address and the task queue."""

import asyncio
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from recovery_evidence.adapters.temporal import interceptor
from tests.adapters.engines import shop
from tests.adapters.engines.stage import KILLED, START


@activity.defn(name="sync")
def place(order: str, way: str) -> str:
    shop.cues.visit(order, START)
    return shop.WAYS[way](order)


@activity.defn(name="async")
async def place_async(order: str, way: str) -> str:
    await asyncio.to_thread(shop.cues.visit, order, START)
    return await shop.ASYNC_WAYS[way](order)


async def main(address, queue):
    logging.disable(logging.WARNING)  # every failed activity would print its traceback
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    await Worker(
        await Client.connect(address),
        task_queue=queue,
        activities=[place, place_async],
        activity_executor=ThreadPoolExecutor(32),
        max_concurrent_activities=32,
        interceptors=[interceptor(shop.journal, shop.is_worth_a_retry)],
    ).run()


if __name__ == "__main__":
    # Like a supervisor, start the worker again whenever it is killed. A fork spares the imports.
    while pid := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL:
            sys.exit("the worker failed")
        shop.cues.visit("worker", KILLED)
    asyncio.run(main(*sys.argv[1:]))
