"""What watching adds to a request on loopback, as a ratio to the same client unwatched.

Run `python -m tests.benchmarks.http_cost`. The server has a process of its own, so that it takes
no turns with the client at the interpreter's lock.
"""

import itertools
import statistics
import subprocess
import sys
from functools import partial

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal, manual
from tests.benchmarks.cost import compare, timer
from tests.support import ROOT
from tests.support.clients import Httpx, Httpx2, Requests

CALLS = 5
BATCHES = 50
SERVER = """
import sys
from tests.support.fault_server import FaultServer
with FaultServer() as server:
    print(server.url, flush=True)
    sys.stdin.read()"""


def in_turns(ours, baseline):
    """Both sides' rounds, as the medians of short batches that alternate, since sockets drift."""
    medians = []

    def our_round():
        batches = [(ours(), baseline()) for _ in range(BATCHES)]
        medians[:] = map(statistics.median, zip(*batches, strict=True))
        return medians[0]

    return our_round, lambda: medians[1]


def measure(make, url):
    with make() as watched, make() as plain:
        post, plain_post = (partial(c.raw.post, url, json={"id": 17}) for c in (watched, plain))
        names = {"journal": MemoryJournal(), "names": map(str, itertools.count())}
        attempt = "with journal.operation(next(names)).attempt(watcher) as attempt: "
        ours = timer(attempt + "post()", CALLS, watcher=watched.watch(), post=post, **names)
        by_hand = attempt + "attempt.begin_effect(); post()"
        attempt_alone = timer(by_hand, CALLS, watcher=manual, post=plain_post, **names)
        baseline, name = timer(plain_post, CALLS), make.__name__.lower()
        compare(f"watched {name} in an attempt / unwatched", None, *in_turns(ours, baseline))
        everyone = timer(attempt + "post()", CALLS, watcher=watched_clients, post=post, **names)
        compare("  the same, with watched_clients / unwatched", None, *in_turns(everyone, baseline))
        compare("  the same, marked by hand / unwatched", None, *in_turns(attempt_alone, baseline))


if __name__ == "__main__":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=ROOT, **pipes) as server:
        url = server.stdout.readline().strip()
        for make in (Httpx, Httpx2, Requests):
            measure(make, url)
