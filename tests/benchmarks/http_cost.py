"""What the wrappers add to a request on loopback, beside a process that has none.

Run `python -m tests.benchmarks.http_cost`. The server has a process of its own, so that it takes
no turns with the client at the interpreter's lock.
"""

import gc
import itertools
import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import httpx

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal
from tests.benchmarks.cost import compare
from tests.support import ROOT
from tests.support.clients import ALL_CLIENTS

CALLS = 5
BATCHES = 50
SERVER = """
import sys
from tests.support.fault_server import FaultServer
with FaultServer() as server:
    print(server.url, flush=True)
    sys.stdin.read()"""

journal, names = MemoryJournal(keep=100), map(str, itertools.count())


def in_an_attempt(work):
    with journal.operation(next(names)).attempt(watched_clients):
        work()


@cache
def client_of(name):
    return ALL_CLIENTS[name]()


def batch(name, url, *, inside):
    """The seconds that one request takes."""
    post, start = partial(client_of(name).send, "POST", url), time.perf_counter()
    for _ in range(CALLS):
        in_an_attempt(post) if inside else post()
    return (time.perf_counter() - start) / CALLS


def in_turns(ours, baseline):
    """Both sides' rounds, as the medians of short batches that alternate, since sockets drift."""
    medians = []

    def our_round():
        batches = [(ours(), baseline()) for _ in range(BATCHES)]
        medians[:] = map(statistics.median, zip(*batches, strict=True))
        return medians[0]

    return our_round, lambda: medians[1]


def requests_cost(url):
    def timed(process, name, *, inside=False):
        return lambda: process.submit(batch, name, url, inside=inside).result()

    fresh = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with fresh() as wrapped, fresh() as bare:
        for name in ("httpx", "httpx2", "requests", "urllib3", "aiohttp"):
            baseline = timed(bare, name)
            inside = in_turns(timed(wrapped, name, inside=True), baseline)
            compare(f"{name}, an attempt and its request / no wrappers", None, *inside)
            outside = in_turns(timed(wrapped, name), baseline)
            compare(f"{name}, outside any attempt / no wrappers", 1.05, *outside)


def growth():
    """Over a mocked transport, so that the attempt's own bookkeeping is most of the cost."""
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))

    def post(count):
        for number in range(count):
            client.post(f"http://127.0.0.1/{number}")

    def each_of(count):
        start = time.perf_counter()
        in_an_attempt(partial(post, count))
        return (time.perf_counter() - start) / count

    title = "a request in an attempt of 10,000 / of 1,000"
    compare(title, 1.2, partial(each_of, 10_000), partial(each_of, 1_000))
    for done in range(20_000, 100_001, 20_000):
        for _ in range(20_000):
            in_an_attempt(partial(post, 1))
        gc.collect()
        print(f"after {done:,} attempts: {sys.getallocatedblocks():,} blocks in use", flush=True)


if __name__ == "__main__":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=ROOT, **pipes) as server:
        requests_cost(server.stdout.readline().strip())
    growth()
