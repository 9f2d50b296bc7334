"""Clients that nobody passed to `watch`, in careless functions. The server's count is the truth."""

import itertools
from functools import partial

import pytest

from tests.support.clients import Urllib
from tests.support.deliveries import WATCHERS, deliver
from tests.support.fault_server import FaultServer
from tests.support.journals import COMPLETED, QUARANTINED, READY

UNSENT = ("refused", "TLS fails")
SENT = (
    "reset before the read",
    "429",
    "503",
    "307 to a dead port",
    "commit, reset",
    "commit, close",
    "commit, 502",
    "commit, truncated body",
    "commit, 303 to a 502",
    "commit, 303 to a dead port",
)


def sends(client, method, url):
    client.send(method, url)


def resends(client, method, url):
    if client.swallow(method, url):
        client.send(method, url)


def signs_each_resend(client, method, url):
    if client.swallow(method, f"{url}/?signature=1", b"1"):
        client.send(method, f"{url}/?signature=2", b"2")


def swallows(client, method, url):
    client.swallow(method, url)


def fails_afterwards(client, method, url):
    client.swallow(method, url)
    raise KeyError


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_no_fault_commits_twice_and_none_completes_without_a_commit(any_client, watcher, tls):
    """Under `manual`, the function forgets to mark."""
    programs = [sends, resends, signs_each_resend, swallows, fails_afterwards]
    methods, wrong = itertools.cycle(["POST", "PUT"]), []
    for fault, program in itertools.product((*UNSENT[: 1 + tls], *SENT), programs):
        # urllib follows no redirect of a PUT, and an unfollowed 303 stops only the same write.
        method = "POST" if "303" in fault and type(any_client) is Urllib else next(methods)
        with FaultServer(fault, tls=tls) as server:
            work = partial(program, any_client, method, server.url)
            state, _ = deliver(work, *WATCHERS[watcher], times=3, between=server.open)
        if server.commits not in {COMPLETED: [1], READY: [0], QUARANTINED: [0, 1]}[state]:
            wrong.append((fault, program.__name__, method, state.name, server.commits))
    assert wrong == []


@pytest.mark.parametrize("program", [sends, resends, swallows])
@pytest.mark.parametrize("origin", ["http://127.0.0.1", "https://127.0.0.1", "http://localhost"])
def test_under_watched_clients_a_refused_connection_stays_ready(any_client, serve, origin, program):
    """An event loop starts a thread to look up a name, and that thread outlives the attempt."""
    server = serve("refused", tls=origin.startswith("https"))
    work = partial(program, any_client, "POST", f"{origin}:{server.port}")
    assert deliver(work, *WATCHERS["watched_clients"]).state is READY
    server.open()
    assert (deliver(work, *WATCHERS["watched_clients"]), server.commits) == ((COMPLETED, None), 1)
