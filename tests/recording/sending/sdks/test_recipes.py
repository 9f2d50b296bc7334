"""The manual's recipes, exactly as written, against faults. The server's count is the truth."""

import json
import select
import socket
from contextlib import suppress

import pytest

from recovery_evidence.adapters import watched_clients
from tests.support.app_server import AppServer
from tests.support.docs import run_block
from tests.support.fault_server import Listener
from tests.support.journals import COMPLETED, QUARANTINED, READY
from tests.support.providers import Provider
from tests.support.redis_server import RedisServer

RECIPES = {"draft-17": "def draft(", "archive-17": "def archive(", "count-17": "def count("}


@pytest.fixture
def deliver(journal, monkeypatch):
    """Runs the recipe that has this operation, whatever it raises. Gives the operation's state."""
    monkeypatch.setattr("recovery_evidence.recording.MemoryJournal", lambda: journal)

    def deliver(name, **settings):
        names = {"journal": journal, "MODEL": "a-model", "watched_clients": watched_clients}
        with suppress(Exception):
            run_block("integrations/sdks.md", RECIPES[name], names | settings)
        return journal.operation(name).state

    return deliver


@pytest.mark.large
def test_the_first_recipe_recovers_an_unsent_call_and_never_repeats_a_sent_one(deliver):
    with Provider("refused", "commit, reset") as server:
        assert deliver("draft-17", API=server.url) is READY
        server.open()
        assert [deliver("draft-17", API=server.url) for _ in range(2)] == [QUARANTINED] * 2
    assert server.commits == 1


@pytest.mark.large
def test_the_boto3_recipe_gets_past_a_5xx_on_its_read_and_on_a_part(deliver, stack):
    failing = {"DynamoDB_20120810.GetItem", "partNumber=2"}

    def aws(request):
        target = request.headers.get("X-Amz-Target")
        if hit := {each for each in failing if each == target or each in request.path}:
            failing.difference_update(hit)
            return 500, b""
        if target:
            return 200, json.dumps({"Item": {"text": {"S": "x" * 9_000_000}}}).encode()
        return 200, b"<Result><UploadId>17</UploadId></Result>", 'ETag: "17"'

    state = deliver("archive-17", API=stack.enter_context(AppServer(aws)).url)
    assert (state, failing) == (COMPLETED, set())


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
