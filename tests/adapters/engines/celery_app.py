"""What `celery worker` loads in the tests."""

import os

from celery import Celery

from recovery_evidence.adapters.celery import task_class
from tests.adapters.engines import shop
from tests.adapters.engines.stage import START

app = Celery()  # its broker and result store come from the environment
app.conf.update(
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_acks_on_failure_or_timeout=False,  # so that the hard time limit puts the message back
    worker_lost_wait=0.1,
    worker_prefetch_multiplier=1,
)
if "SHOP_VISIBILITY_SECONDS" in os.environ:
    seconds = int(os.environ["SHOP_VISIBILITY_SECONDS"])
    app.conf.broker_transport_options = {"visibility_timeout": seconds}
Base = task_class(shop.journal, shop.is_worth_a_retry)


def place(order, way="with hooks"):
    shop.cues.visit(order, START)
    return shop.WAYS[way](order)


for name, options in {
    "place": {"max_retries": 5},
    "place with no retries": {"max_retries": 0},
    "place with autoretry": {"max_retries": 2, "autoretry_for": (Exception,)},
    "place with backoff": {"max_retries": 1, "retry_backoff": 2, "retry_jitter": False},
}.items():
    app.task(name=name, base=Base, default_retry_delay=0.05, **options)(place)


@app.task(name="visit")
def visit(order, point):
    """Stands for the next task of a chain, or for an error callback."""
    shop.cues.visit(order, point)


@app.task(name="retry from inside", base=Base, bind=True)
def retry_from_inside(self, order):
    """The message goes out while the attempt is still open."""
    shop.cues.visit(order, START)
    with shop.journal.operation(order).attempt(shop.watcher):
        if not self.request.retries:
            retry = self.retry(countdown=0, throw=False)
            shop.cues.await_visit(order, START, 3)
            raise retry
        return shop.send(order)
