"""The manual's lines for RQ and Dramatiq, on real workers."""

import json

import pytest

from tests.engines.stage import BEFORE_MARK, PATIENCE_SECONDS, Stage
from tests.support import ROOT, wait_until
from tests.support.docs import BLOCK
from tests.support.journals import COMPLETED, Worker, fail
from tests.support.provider import FAULTS
from tests.support.redis_server import RedisServer

rq = pytest.importorskip("rq")

BLOCKS = BLOCK.findall((ROOT / "docs" / "engines.md").read_text(encoding="utf-8"))

# What the page leaves to its reader.
READER = """
from tests.engines import shop

def charge(order):
    shop.cues.visit(order, "start")
    return shop.WAYS["without hooks" if order == "quarantined" else "with hooks"](order)
"""


@pytest.fixture
def stage(tmp_path, postgres):
    """One order meets a running attempt, and one a quarantine."""
    with Stage(tmp_path, postgres.new_database()) as stage:
        stage.redis = stage.enter_context(RedisServer())
        stage.environment["PYTHONPATH"] = f"{ROOT}:{tmp_path}"
        fail(stage.journal.operation("quarantined"), marked=True)
        stage.owner = Worker(stage.journal.operation("running"))
        yield stage


def write_recipe(stage, library):
    """The page's first block and the library's, on the stage's journal, as the module `recipe`."""
    [block] = [each for each in BLOCKS if f"import {library}" in each]
    common = BLOCKS[0].replace('open_journal("payments.db")', "shop.journal")
    address = f"REDIS_ADDRESS = {stage.redis.address}\n"
    (stage.folder / "recipe.py").write_text(READER + address + common + block)


def run_orders(stage, faults, enqueue):
    """`enqueue` is code that sends `order`."""
    for fault in faults:
        stage.provider.arm(fault, fault)
    orders = ["quarantined", "running", *faults]
    program = f"from recipe import *\nfor order in {json.dumps(orders)}: {enqueue}"
    assert stage.start("-c", program).wait(PATIENCE_SECONDS) == 0
    stage.await_visit("running", "start", 2)
    stage.owner.end(OSError())
    is_done = lambda order: stage.journal.operation(order).state is COMPLETED  # noqa: E731
    wait_until(lambda: all(map(is_done, orders[1:])), PATIENCE_SECONDS)
    stage.assert_placed_once({each: stage.journal.operation(each).receipt for each in orders[1:]})
    assert (len(stage.visits("quarantined")), stage.visits("quarantined", BEFORE_MARK)) == (1, [])


def test_rq(stage):
    write_recipe(stage, "rq")
    program = "import recipe; from rq.cli import main; main()"  # each job is a fork of this
    stage.start("-c", program, "worker", "--with-scheduler", "--quiet", "--url", stage.redis.url)
    queue = "rq.Queue(connection=__import__('redis').Redis(*REDIS_ADDRESS))"
    run_orders(stage, FAULTS, f"{queue}.enqueue(charge_job, order, retry=RETRY)")


def test_dramatiq(stage):
    """It takes minutes to deliver a dead worker's messages again, so no fault here is a kill."""
    write_recipe(stage, "dramatiq")
    stage.start("-m", "dramatiq", "recipe", "--processes=1", "--threads=4")
    run_orders(stage, [each for each in FAULTS if "killed" not in each], "charge_order.send(order)")
