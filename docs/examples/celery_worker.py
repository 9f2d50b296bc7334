"""A Celery task whose worker dies right after it has charged. The order is still charged once.

Set RECOVERY_EVIDENCE_JOURNAL to a new file's absolute path. With Redis running, start
`celery -A celery_worker worker` in this folder, and then run this file.
"""

import os
import signal
from pathlib import Path

from celery import Celery

from recovery_evidence.adapters.celery import task_class
from recovery_evidence.recording import DeferredJournal, Found, Snapshot, open_journal

REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1")
JOURNAL = os.environ["RECOVERY_EVIDENCE_JOURNAL"]
LEDGER = Path("ledger.txt")  # stands in for a payment provider

journal = DeferredJournal(lambda: open_journal(JOURNAL))
app = Celery(broker=REDIS_URL, backend=REDIS_URL)
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_lost_wait=1)


def charges_of(order: int) -> int:
    return LEDGER.read_text().split().count(str(order)) if LEDGER.exists() else 0


def find_charge(held: Snapshot, order: int) -> Found[str] | None:
    return Found(f"receipt-{order}") if charges_of(order) else None


@app.task(name="charge", base=task_class(journal))
@journal.once("charge-{order}", lease=2, find=find_charge)
def charge(order: int) -> str:
    with LEDGER.open("a") as ledger:
        print(order, file=ledger)
    os.kill(os.getpid(), signal.SIGKILL)  # the worst moment
    return f"receipt-{order}"


if __name__ == "__main__":
    for _ in range(2):
        print(charge.delay(17).get(timeout=90))
    print("charges:", charges_of(17))
