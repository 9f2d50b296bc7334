"""A Temporal activity that loses the answer to its charge. The order is still charged once.

Set RECOVERY_EVIDENCE_JOURNAL to a new file's absolute path. Start `temporal server start-dev`, and
then run this file.
"""

import asyncio
import os
import uuid
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():  # or the sandbox loads them for each workflow
    from recovery_evidence.adapters.temporal import interceptor
    from recovery_evidence.recording import DeferredJournal, Found, Snapshot, open_journal

LEDGER = Path("ledger.txt")  # stands in for a payment provider

# The sandbox runs this file again for each workflow, so the journal must not open at import.
journal = DeferredJournal(lambda: open_journal(os.environ["RECOVERY_EVIDENCE_JOURNAL"]))


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, order: int) -> str:
        limit = timedelta(seconds=30)
        return await workflow.execute_activity("charge", order, start_to_close_timeout=limit)


def charges_of(order: int) -> int:
    return LEDGER.read_text().split().count(str(order)) if LEDGER.exists() else 0


def find_charge(held: Snapshot, order: int) -> Found[str] | None:
    return Found(f"receipt-{order}") if charges_of(order) else None


@activity.defn
@journal.once("charge-{order}", lease=30, find=find_charge)
async def charge(order: int) -> str:
    with LEDGER.open("a") as ledger:
        print(order, file=ledger)
    raise ConnectionResetError("the answer was lost")


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233"))
    async with Worker(
        client,
        task_queue="shop",
        workflows=[Checkout],
        activities=[charge],
        interceptors=[interceptor(journal)],
    ):
        for _ in range(2):
            run = uuid.uuid4().hex
            print(await client.execute_workflow(Checkout.run, 17, id=run, task_queue="shop"))
    print("charges:", charges_of(17))


if __name__ == "__main__":
    asyncio.run(main())
