"""Real interrupts at random moments: none is swallowed, and none leaks a lock."""

import contextvars
import gc
import io
import random
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest
import requests

from recovery_evidence.adapters.requests import watch
from recovery_evidence.recording import AttemptRefusedError, MemoryJournal, manual
from tests.support import CLEAN
from tests.support.forks import finish, start
from tests.support.journals import succeed

pytestmark = [
    pytest.mark.large,
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


def until_ctrl_c(generator, work):
    """Repeats `work` until an interrupt lands at a random moment. For a child process."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in Hypothesis's collector callback
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, 2e-4))
        for _ in range(100_000):
            work()
        pytest.fail("Ctrl-C was swallowed")


def assert_another_thread_can(work):
    done = threading.Event()
    threading.Thread(target=lambda: (work(), done.set()), daemon=True).start()
    assert done.wait(30), "a lock was leaked"


def test_ctrl_c_at_any_moment_leaves_the_journal_usable(journal, seed):
    def storm():
        generator, effects = random.Random(seed), []

        def work(name):
            with suppress(AttemptRefusedError), journal.operation(name).attempt():
                effects.append(name)

        for name in map(str, range(300)):
            contextvars.Context().run(until_ctrl_c, generator, partial(work, name))
        assert len(effects) == len(set(effects))
        assert_another_thread_can(lambda: succeed(journal.operation("after")))

    finish(start(storm))


OPENED = []  # kept, as Python also drops an interrupt that lands in a weak reference's callback


@pytest.mark.parametrize(
    "work",
    [
        lambda operation, attempt: attempt.begin_effect().refute(),
        lambda operation, attempt: attempt.report(cleanup=CLEAN),
        lambda operation, attempt: attempt.set_receipt("ch_1"),
        lambda operation, attempt: operation.state,
        lambda operation, attempt: OPENED.append(MemoryJournal()),
    ],
    ids=["mark", "report", "receipt", "read", "open"],
)
def test_ctrl_c_at_any_moment_holds_up_no_other_thread(operation, seed, work):
    def storm():
        generator = random.Random(seed)
        with operation.attempt(manual) as attempt:
            for _ in range(1000):
                until_ctrl_c(generator, partial(work, operation, attempt))
            assert_another_thread_can(partial(work, operation, attempt))

    finish(start(storm))


def test_ctrl_c_at_any_moment_leaves_a_watched_session_usable(seed):
    class Offline(requests.adapters.HTTPAdapter):
        def send(self, request, **options):
            response = requests.Response()
            response.raw = io.BytesIO()
            return response

    def storm():
        generator, session = random.Random(seed), requests.Session()
        session.mount("http://", Offline())
        watch(session, harmless=lambda request: True)
        request = requests.Request("GET", "http://127.0.0.1/").prepare()
        work = partial(session.get_adapter(request.url).send, request)
        work()
        for _ in range(3000):
            until_ctrl_c(generator, work)
        assert_another_thread_can(work)

    finish(start(storm))
