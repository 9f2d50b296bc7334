"""The manual's recipes, exactly as written, against faults. The server's count is the truth."""

import select
import socket
from contextlib import suppress

import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import SqliteJournal, manual, require_attempt
from recovery_evidence.testing import check_http
from tests.support.docs import run_block
from tests.support.fault_server import Listener
from tests.support.journals import QUARANTINED, READY
from tests.support.providers import Provider, reply
from tests.support.redis_server import RedisServer
from tests.support.sdks import KEY, quick_checks

# Each recipe's operation, and a piece of its code that no other recipe has.
OVER_HTTP = {
    "draft-17": "def draft(",
    "review-17": "def review(",
    "refund-ch_17": "def refund(",
    "refund-ch_18": "def refund_async(",
    "ship-17": "def ship(",
    "label-17": "def print_label(",
    "announce-17": "def announce_async(",
    "announce-18": "def announce(",
}
RECIPES = OVER_HTTP | {"count-17": "def count("}


def run_recipe(name, journal, **settings):
    names = {"journal": journal, "KEY": KEY, "MODEL": "a-model"}
    names.update(manual=manual, require_attempt=require_attempt, watched_clients=watched_clients)
    run_block("sdks.md", RECIPES[name], names | settings)


@pytest.fixture
def deliver(journal):
    """Runs the recipe that has this operation, whatever it raises. Gives the operation's state."""

    def deliver(name, **settings):
        with suppress(Exception):
            run_recipe(name, journal, **settings)
        return journal.operation(name).state

    return deliver


@pytest.mark.parametrize("fault", ["reset", "502"])
@pytest.mark.parametrize("name", OVER_HTTP)
def test_an_sdk_recipe_recovers_an_unsent_call_and_never_repeats_a_sent_one(deliver, name, fault):
    with Provider("refused", f"commit, {fault}") as server:
        assert deliver(name, API=server.url) is READY
        server.open()
        assert [deliver(name, API=server.url) for _ in range(2)] == [QUARANTINED] * 2
    assert server.commits == 1


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:check_http. the client outwaited")
@pytest.mark.parametrize("name", OVER_HTTP)
def test_an_sdk_recipe_passes_check_http_with_crashes(name, tmp_path, deliver):
    with Provider() as server:
        deliver(name, API=server.url)  # so that each fork finds the SDK imported and warm

    def run(service):
        run_recipe(name, SqliteJournal(tmp_path / f"{service.name}.db"), API=service.url)

    with quick_checks():
        report = check_http(
            run,
            lambda request: {"ok": True, "id": "17"},
            harmless=lambda request: request.path.endswith("/auth.test"),
            idempotency_key="Idempotency-Key" if name.startswith("refund") else None,
            crashes=True,
        )
    assert report.finished >= 2  # with no fault, and after the refused connection


def test_the_lambda_recipe_quarantines_a_failure_that_comes_inside_a_200(deliver):
    with Provider(reply(200, b"{}", "X-Amz-Function-Error: Unhandled", commits=True)) as server:
        assert deliver("label-17", API=server.url) is QUARANTINED


class LosesOneReply(Listener):
    """Passes commands on to Redis, and hangs up in place of the first reply to an increment."""

    def __init__(self, redis_address):
        super().__init__()
        self.redis_address, self.address = redis_address, self.socket.getsockname()
        self.has_lost = False

    def serve(self, client):
        with socket.create_connection(self.redis_address) as upstream:
            other = {client: upstream, upstream: client}
            is_increment = False
            while ready := select.select(list(other), [], [], 30)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                if is_increment and not self.has_lost:
                    self.has_lost = True
                    return
                is_increment = b"INCR" in data
                other[ready[0]].sendall(data)


def test_redis_resends_by_default_but_not_in_the_recipe(deliver, stack):
    import redis

    server = stack.enter_context(RedisServer())
    truth = stack.enter_context(redis.Redis(*server.address))
    relay = stack.enter_context(LosesOneReply(server.address))
    assert deliver("count-17", REDIS_ADDRESS=relay.address) is READY
    relay.open()
    assert deliver("count-17", REDIS_ADDRESS=relay.address) is QUARANTINED
    assert truth.get("orders") == b"1"

    relay.has_lost = False
    with redis.Redis(*relay.address) as by_default:
        by_default.incr("others")
    assert truth.get("others") == b"2"
