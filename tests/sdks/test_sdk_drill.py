"""Real SDKs on their default retries, under a retry loop. The provider's count is the truth."""

from contextlib import suppress

import pytest

from recovery_evidence.adapters import watched_clients
from tests.support import wait_until
from tests.support.journals import COMPLETED, QUARANTINED, READY
from tests.support.providers import Provider
from tests.support.sdks import SDKS

STRIPES = ["stripe", "stripe, async"]


def deliver_three_times(sdk, operation, server):
    """As a queue would, whatever the error. Only the gate stands in the way."""
    for _ in range(3):
        with suppress(Exception):
            sdk.call(operation)
        server.open()


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.parametrize("fault", ["refused", "TLS fails"])
def test_a_watched_sdks_call_that_never_left_is_sent_again(name, fault, operation):
    with Provider(fault, tls=fault == "TLS fails") as server, SDKS[name](server.url) as sdk:
        deliver_three_times(sdk, operation, server)
    assert (server.commits, operation.state) == (1, COMPLETED)


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.parametrize("fault", ["reset", "502", "truncated body", "hang"])
def test_a_watched_sdk_commits_once_under_a_fault_after_the_commit(name, fault, operation):
    timeout = 0.3 if fault == "hang" else 30
    with Provider(f"commit, {fault}") as server, SDKS[name](server.url, timeout=timeout) as sdk:
        # On a busy machine, the short timeout can also strike before anything is sent.
        wait_until(lambda: deliver_three_times(sdk, operation, server) or server.heads)
        wait_until(lambda: server.commits)
    assert (server.commits, operation.state) == (1, QUARANTINED)


@pytest.mark.parametrize("name", [name for name in SDKS if name not in STRIPES])
def test_an_unwatched_sdk_commits_twice_in_one_call_after_a_reset(name, operation):
    with Provider("commit, reset") as server, SDKS[name](server.url, watched=False) as sdk:
        sdk.call(operation)
    assert server.commits == 2


@pytest.mark.parametrize("name", STRIPES)
@pytest.mark.parametrize("fault", ["reset", "502"])
def test_stripes_own_retries_go_quietly_with_their_key(name, fault, operation, caplog):
    with Provider(f"commit, {fault}") as server, SDKS[name](server.url) as sdk:
        sdk.options = {"max_network_retries": 2}
        sdk.call(operation)
    assert (len(server.heads), server.commits, operation.state) == (2, 1, COMPLETED)
    assert not caplog.records


@pytest.mark.parametrize("name", ["openai", "openai, async", "anthropic", "anthropic, async"])
def test_an_sdks_numbered_retry_is_refused_under_a_plain_attempt_with_its_clients_own_watcher(
    name, operation
):
    with Provider("commit, reset") as server, SDKS[name](server.url) as sdk:
        sdk.watcher = sdk.own_watcher
        deliver_three_times(sdk, operation, server)
    assert (server.commits, operation.state) == (1, QUARANTINED)


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.parametrize(("fault", "state"), [("commit, reset", QUARANTINED), ("refused", READY)])
@pytest.mark.large
def test_watched_clients_holds_an_unwatched_sdks_failed_write_unless_it_never_connected(
    name, operation, fault, state
):
    with Provider(*[fault] * 12) as server, SDKS["stripe"](server.url):  # some client is watched
        with SDKS[name](server.url, watched=False) as sdk, suppress(Exception):
            with operation.attempt(watched_clients):
                sdk.call(None)
    assert operation.state is state
