"""The manual's recipes for RQ, Dramatiq and arq, on real workers."""

import pytest

from tests.adapters.engines.stage import AFTER_COMMIT, BEFORE_MARK, HOLD, PATIENCE_SECONDS, Stage
from tests.support import ROOT, wait_until
from tests.support.docs import BLOCK
from tests.support.journals import COMPLETED, Worker, fail
from tests.support.provider import FAULTS
from tests.support.redis_server import RedisServer

rq = pytest.importorskip("rq")

PAGE = (ROOT / "docs" / "integrations" / "queues.md").read_text(encoding="utf-8")
COMMON, *RECIPES = BLOCK.findall(PAGE.partition("## RQ, Dramatiq and arq")[2])

# What the page leaves to its reader.
READER = """
from tests.adapters.engines import shop
from tests.adapters.engines.shop import journal

def charge(order):
    shop.cues.visit(order, "start")
    return shop.{ways}["without hooks" if order == "quarantined" else "with hooks"](order)
"""

# Dramatiq and arq take minutes to deliver a dead worker's messages again.
FAULTS_BUT_KILLS = [each for each in FAULTS if "killed" not in each]
STALLS = {"stalls before the send": BEFORE_MARK, "stalls after the send": AFTER_COMMIT}
LIMIT_SECONDS = 3


@pytest.fixture
def stage(tmp_path, postgres):
    """One order meets a running attempt, one a quarantine, and two the queue's time limit."""
    with Stage(tmp_path, postgres.new_database()) as stage:
        stage.redis = stage.enter_context(RedisServer())
        stage.environment["PYTHONPATH"] = f"{ROOT}:{tmp_path}"
        fail(stage.journal.operation("quarantined"), marked=True)
        stage.owner = Worker(stage.journal.operation("running"))
        for order, point in STALLS.items():
            stage.cue(order, point, HOLD)
        yield stage


def write_recipe(stage, library, ways="WAYS", more=""):
    """The common block and the library's, on the stage's journal, as the module `recipe`."""
    [block] = [each for each in RECIPES if f"import {library}" in each]
    address = f"REDIS_ADDRESS = {stage.redis.address}\n"
    text = READER.format(ways=ways) + address + COMMON + block + more
    (stage.folder / "recipe.py").write_text(text)


def run_orders(stage, faults, enqueue):
    """`enqueue` is code that sends `order`, with a time limit of `seconds`."""
    for fault in faults:
        stage.provider.arm(fault, fault)
    orders = ["quarantined", "running", *faults, *STALLS]
    limits = {order: LIMIT_SECONDS if order in STALLS else PATIENCE_SECONDS for order in orders}
    program = f"from recipe import *\nfor order, seconds in {limits}.items(): {enqueue}"
    assert stage.start("-c", program).wait(PATIENCE_SECONDS) == 0
    stage.await_visit("running", "start", 2)
    stage.owner.end(OSError())
    is_done = lambda order: stage.journal.operation(order).state is COMPLETED  # noqa: E731
    wait_until(lambda: all(map(is_done, orders[1:])), PATIENCE_SECONDS)
    stage.assert_placed_once({each: stage.journal.operation(each).receipt for each in orders[1:]})
    assert (len(stage.visits("quarantined")), stage.visits("quarantined", BEFORE_MARK)) == (1, [])
    assert all(stage.visits(order, point) for order, point in STALLS.items())


@pytest.mark.large
def test_the_rq_recipe_finishes_each_order_once_through_faults_and_time_limits(stage):
    write_recipe(stage, "rq")
    program = "import recipe; from rq.cli import main; main()"  # each job is a fork of this
    stage.start("-c", program, "worker", "--with-scheduler", "--quiet", "--url", stage.redis.url)
    queue = "rq.Queue(connection=__import__('redis').Redis(*REDIS_ADDRESS))"
    enqueue = f"{queue}.enqueue(charge_job, order, retry=RETRY, job_timeout=seconds)"
    run_orders(stage, FAULTS, enqueue)


@pytest.mark.large
def test_the_dramatiq_recipe_finishes_each_order_once_through_faults_and_time_limits(stage):
    write_recipe(stage, "dramatiq")
    stage.start("-m", "dramatiq", "recipe", "--processes=1", "--threads=4")
    enqueue = "charge_order.send_with_options(args=(order,), time_limit=1000 * seconds)"
    run_orders(stage, FAULTS_BUT_KILLS, enqueue)


ARQ_EXTRAS = f"""
WorkerSettings.job_timeout = {LIMIT_SECONDS}
WorkerSettings.max_jobs = 3  # the shop runs each job in a thread, and a stalled job keeps its own

async def enqueue(order):
    await (await arq.create_pool(WorkerSettings.redis_settings)).enqueue_job("charge_task", order)
"""


@pytest.mark.large
def test_the_arq_recipe_finishes_each_order_once_through_faults_and_time_limits(stage):
    pytest.importorskip("arq")
    write_recipe(stage, "arq", "ASYNC_WAYS", ARQ_EXTRAS)
    loop = "import asyncio; asyncio.set_event_loop(asyncio.new_event_loop())"
    stage.start("-c", f"{loop}; import arq, recipe; arq.run_worker(recipe.WorkerSettings)")
    run_orders(stage, FAULTS_BUT_KILLS, "asyncio.run(enqueue(order))")
