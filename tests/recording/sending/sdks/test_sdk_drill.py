"""Real SDKs as they come, with their work delivered thrice. The provider's count is the truth."""

from contextlib import suppress

import pytest

from tests.support import wait_until
from tests.support.deliveries import DONE, WATCHERS, deliver, rotate
from tests.support.journals import COMPLETED, QUARANTINED, READY
from tests.support.providers import Provider
from tests.support.sdks import SDKS

STRIPES = ["stripe", "stripe, async"]
each_sdk = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.large] * (name != "boto3, sqs")) for name in SDKS],
)


def swallowing(sdk):
    def work():
        with suppress(Exception):
            sdk.call()

    return work


@each_sdk
@pytest.mark.parametrize("fault", ["refused", "TLS fails"])
def test_under_watched_clients_a_call_that_never_left_is_sent_again(name, fault):
    with Provider(fault, tls=fault == "TLS fails") as server, SDKS[name](server.url) as sdk:
        state, _ = deliver(sdk.call, *WATCHERS["watched_clients"], times=3, between=server.open)
    assert (server.commits, state) == (1, COMPLETED)


@each_sdk
@pytest.mark.parametrize("watcher", WATCHERS)
def test_no_fault_commits_twice_and_none_completes_without_a_commit(name, watcher):
    """Under `manual`, the function forgets to mark."""
    after_the_commit = [(f"commit, {each}",) for each in ("reset", "500", "502", "truncated body")]
    for faults in [("refused",), ("429",) * 12, ("503",) * 12, *after_the_commit]:
        tls = rotate([False, True], f"{name} {watcher} {faults}")
        for swallows in (False, True):
            with Provider(*faults, tls=tls) as server, SDKS[name](server.url) as sdk:
                work = swallowing(sdk) if swallows else sdk.call
                state, _ = deliver(work, *WATCHERS[watcher], times=3, between=server.open)
            allowed = {COMPLETED: [1], READY: [0], QUARANTINED: [0, 1]}[state]
            assert server.commits in allowed, (faults[0], tls, swallows, state)


@each_sdk
def test_a_call_that_timed_out_after_its_commit_is_not_sent_again(name):
    watchers = WATCHERS[rotate(WATCHERS, name)]
    with Provider("commit, hang") as server, SDKS[name](server.url, timeout=0.3) as sdk:
        # On a busy machine, the short timeout can also strike before anything is sent.
        wait_until(lambda: deliver(sdk.call, *watchers, times=3) and server.heads)
        wait_until(lambda: server.commits)
    assert server.commits == 1


@each_sdk
def test_outside_an_attempt_each_sdk_but_stripe_commits_twice_after_a_reset(name):
    with Provider("commit, reset") as server, SDKS[name](server.url) as sdk:
        swallowing(sdk)()
    assert server.commits == (1 if name in STRIPES else 2)


@pytest.mark.parametrize("name", STRIPES)
@pytest.mark.parametrize("fault", ["reset", "502"])
def test_stripes_own_retries_go_with_their_key_and_so_does_the_next_call(name, fault, run, caplog):
    with Provider(f"commit, {fault}") as server, SDKS[name](server.url) as sdk:
        sdk.options = {"max_network_retries": 2}
        assert run(lambda: (sdk.call(), sdk.call())) == DONE
    assert (len(server.heads), server.commits, caplog.records) == (3, 2, [])
