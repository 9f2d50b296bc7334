"""The manual's recipes, exactly as written, against faults. The server's count is the truth."""

import select
import socket
from contextlib import nullcontext, suppress

import pytest

from recovery_evidence.recording import manual
from tests.support.django_app import booking_model
from tests.support.docs import run_block
from tests.support.fault_server import Listener
from tests.support.journals import COMPLETED, QUARANTINED, READY
from tests.support.providers import Provider
from tests.support.redis_server import RedisServer
from tests.support.sdks import KEY

OVER_HTTP = [
    "draft-17",
    "review-17",
    "refund-17",
    "refund-18",
    "ship-17",
    "announce-17",
    "announce-18",
]


@pytest.fixture
def deliver(journal):
    """Runs the recipe that has this operation, whatever it raises. Gives the operation's state."""

    def deliver(name, **settings):
        names = {"journal": journal, "manual": manual, "KEY": KEY, "MODEL": "a-model"}
        with suppress(Exception):
            run_block("sdks.md", f'"{name}"', names | settings)
        return journal.operation(name).state

    return deliver


@pytest.mark.parametrize("fault", ["reset", "502"])
@pytest.mark.parametrize("name", OVER_HTTP)
def test_a_recipe_recovers_an_unsent_call_and_never_repeats_a_sent_one(deliver, name, fault):
    with Provider("refused", f"commit, {fault}") as server:
        assert deliver(name, API=server.url) is READY
        server.open()
        assert [deliver(name, API=server.url) for _ in range(2)] == [QUARANTINED] * 2
    assert server.commits == 1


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


@pytest.fixture
def bookings():
    booking_model().objects.all().delete()
    return booking_model().objects


@pytest.mark.parametrize("trouble", ["an error", "a swallowed error", "an outer transaction"])
def test_a_transaction_that_rolls_back_is_run_again(deliver, bookings, stack, trouble):
    from django.db import IntegrityError, transaction
    from django.db.models.signals import post_save

    def book_again(instance, **_):
        with suppress(IntegrityError) if trouble == "a swallowed error" else nullcontext():
            bookings.create(order=instance.order)

    if trouble == "an outer transaction":
        stack.enter_context(transaction.atomic())
        stack.callback(transaction.set_rollback, True)
    else:
        post_save.connect(book_again)
        stack.callback(post_save.disconnect, book_again)
    state = deliver("book-17", Booking=bookings.model)
    stack.close()
    assert (state, bookings.count()) == (READY, 0)
    assert (deliver("book-17", Booking=bookings.model), bookings.count()) == (COMPLETED, 1)


def test_a_commit_whose_answer_is_lost_quarantines(deliver, bookings, monkeypatch):
    from django.db import OperationalError, connection

    commit = connection.commit

    def commit_and_lose_the_answer():
        commit()
        raise OperationalError

    monkeypatch.setattr(connection, "commit", commit_and_lose_the_answer)
    assert (deliver("book-17", Booking=bookings.model), bookings.count()) == (QUARANTINED, 1)
