"""Seven ordinary faults with nobody on call: how much is finished, and how much is done twice?

Run `python -m tests.benchmarks.unattended`. With the `peers` dependency group and redis-server,
`--peers` adds DBOS and AWS Powertools. Each order meets one fault, and is delivered again after
each failure, to a worker process that is started again when it dies. The counts are the provider's.
The late commit is tried at every moment at which it can land, and its worst outcome is counted.
"""

import argparse
import collections
import itertools
import logging
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx

from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import SqliteJournal, require_attempt
from tests.support.forks import FORK
from tests.support.provider import (
    FAULTS,
    LATE,
    OrderProvider,
    find_order,
    place_order,
    receipt_of,
    void_reference,
)
from tests.support.redis_server import RedisServer
from tests.support.rivals import dbos_workflow
from tests.support.sdks import offline

LEASE_SECONDS = 0.05
TRIES = 3
LATENESS = range(TRIES + 2)  # in later calls to the provider; no set-up makes as many as the last
OUTCOMES = ("finished", "held", "duplicated")  # from the best to the worst

# A set-up is entered in each new worker, and gives the function that does one order.


@contextmanager
def once(folder, client, **hooks):
    with SqliteJournal(folder / "journal.db") as journal:

        @journal.once(lambda url, order: order, watch(client), lease=LEASE_SECONDS, **hooks)
        def place(url: str, order: str) -> str:
            return place_order(client, url, order, require_attempt().reference)

        yield place


@contextmanager
def dbos(folder, client, *, retries, keyed=False):
    """One workflow for each order, under the order's id, with the request as its step."""

    def step(url, order):
        return place_order(client, url, order, key=order if keyed else None)

    options = {"retries_allowed": retries, "max_attempts": TRIES, "interval_seconds": LEASE_SECONDS}
    with dbos_workflow(f"sqlite:///{folder}/dbos.db", step, **options) as run:
        yield lambda url, order: run(order, url, order)


@contextmanager
def powertools(redis_url, folder, client, *, keyed=False):
    """It is told the invocation's deadline, so that a dead worker's record expires."""
    from aws_lambda_powertools.utilities import idempotency
    from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

    config = idempotency.IdempotencyConfig()
    context = SimpleNamespace(get_remaining_time_in_millis=lambda: int(LEASE_SECONDS * 1000))
    config.register_lambda_context(context)
    store = CachePersistenceLayer(url=redis_url, ssl=False)

    @idempotency.idempotent_function(
        data_keyword_argument="order",
        persistence_store=store,
        config=config,
        key_prefix=folder.name,
    )
    def place(url, order):
        return place_order(client, url, order, key=order if keyed else None)

    yield lambda url, order: place(url, order=order)


OURS = {
    "once with a lease": once,
    "once with find": partial(once, find=find_order),
    "once with find and void": partial(once, find=find_order, void=void_reference),
}


def peers(redis_url):
    return {
        "DBOS": partial(dbos, retries=False),
        "DBOS with step retries": partial(dbos, retries=True),
        "DBOS with step retries and a key": partial(dbos, retries=True, keyed=True),
        "Powertools": partial(powertools, redis_url),
        "Powertools with a key": partial(powertools, redis_url, keyed=True),
    }


def serve(set_up, folder, pipe):
    with httpx.Client(trust_env=False) as client, set_up(folder, client) as place:
        while True:
            delivery = pipe.recv()
            try:
                pipe.send(place(*delivery))
            except Exception:
                pipe.send(None)


class Worker:
    def __init__(self, set_up, folder):
        self.target = partial(serve, set_up, folder)
        self.process = None

    def deliver(self, url, order):
        """The order's receipt, or None if the call failed or the worker was killed."""
        if self.process is None:
            self.pipe, theirs = FORK.Pipe()
            self.process = FORK.Process(target=self.target, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.pipe.send((url, order))
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            assert self.process.exitcode == -9, "the worker failed by itself"
            self.stop()
            return None

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None


def drive(worker, provider, order):
    for _ in range(TRIES):
        if receipt := worker.deliver(provider.url, order):
            break
        time.sleep(2 * LEASE_SECONDS)
    provider.land(order)
    again = worker.deliver(provider.url, order)  # a queue may also repeat what is finished
    if provider.commits[order] > 1:
        return "duplicated"
    if receipt or again:
        assert (again, provider.commits[order]) == (receipt_of(order), 1), "a false success"
        return "finished"
    return "held"


def drill(set_up, folder, lateness=LATENESS):
    """Each fault's outcome."""
    worker, outcomes, numbers = Worker(set_up, folder), {}, itertools.count()
    with ExitStack() as stack:
        provider = stack.enter_context(OrderProvider())
        stack.callback(worker.stop)
        for fault in FAULTS:
            seen = []
            for late_by in lateness if fault == LATE else [0]:
                order = f"order-{next(numbers)}"
                provider.arm(order, fault, late_by)
                seen.append(drive(worker, provider, order))
            outcomes[fault] = max(seen, key=OUTCOMES.index)
    return outcomes


def report(set_ups):
    print(f"{'Set-up':<34}Finished  Duplicated  Held")
    notes = []
    for title, set_up in set_ups.items():
        with tempfile.TemporaryDirectory() as scratch:
            outcomes = drill(set_up, Path(scratch))
        n = collections.Counter(outcomes.values())
        print(f"{title:<34}{n['finished']:>8}{n['duplicated']:>12}{n['held']:>6}", flush=True)
        for outcome in OUTCOMES[1:]:
            if faults := [fault for fault in FAULTS if outcomes[fault] == outcome]:
                notes.append(f"{title}, {outcome}: {'; '.join(faults)}")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="add DBOS and AWS Powertools")
    with_peers = parser.parse_args().peers
    logging.getLogger("recovery_evidence").setLevel(logging.ERROR)
    if with_peers:
        with offline(), RedisServer() as redis:
            report(OURS | peers(redis.url))
    else:
        report(OURS)
