"""No secret reaches a log, the journal or a command's output, whatever fails."""

import base64
import logging
from collections import Counter
from contextlib import contextmanager

import attrs
import cattrs
import httpx
import pytest

from recovery_evidence import adapters, intent_digest
from recovery_evidence._cli import main
from recovery_evidence.recording import Found, JournalError, open_journal
from recovery_evidence.recording._storage.sqlite.store import SqliteStore
from tests.support.fault_server import FaultServer

MARKER = "hunter2"
SECRETS = {
    place: f"{MARKER}-{place}"
    for place in ("password", "path", "query", "header", "body", "argument", "message")
}
BASIC_AUTH = base64.b64encode(f"user:{SECRETS['password']}".encode()).decode()
HOOKS = [
    *("name", "intent", "enter", "exit", "work", "find", "void", "dump", "load"),
    *("harmless", "not_processed", "repeatable", "on_change", "describe", "retry_if"),
]
# What the provider does with the first request of each order. Later requests succeed.
FAULTS = {"lost": "commit, reset", "busy": "429", "broken": "commit, 502", "fine": "commit, 200"}


@attrs.frozen
class Charge:
    id: str


class Shop:
    """A service that uses every hook. The one named `broken` raises, with a secret as its text."""

    def __init__(self, path, broken=None, describe=None):
        self.broken, self.calls, self.raised = broken, Counter(), []
        hook = self.hook
        self.journal = open_journal(
            path, on_change=hook("on_change", None), describe=describe or hook("describe", None)
        )
        self.may_retry = self.journal.retry_if(hook("retry_if", True))
        converter = cattrs.Converter()
        converter.register_unstructure_hook(Charge, lambda charge: self.visit("dump") or charge.id)
        converter.register_structure_hook(
            Charge, lambda text, _: self.visit("load") or Charge(text)
        )
        rules = adapters.http_rules(
            harmless=hook("harmless", False),
            not_processed=lambda response: self.visit("not_processed") or response.status == 429,
            repeatable=hook("repeatable", False),
        )

        def find(held, order, card):
            self.visit("find")
            return Found(Charge("ch_1")) if order == "lost" else None

        @self.journal.once(
            lambda order, card: self.visit("name") or f"charge-{order}",
            *(adapters.watched_clients, rules, self.watcher),
            intent=lambda order, card: self.visit("intent") or intent_digest(card.encode()),
            find=find,
            void=lambda held, order, card: self.visit("void") or False,
            converter=converter,
        )
        def charge(order, card) -> Charge:
            response = self.post(card)
            if response.status_code == 502:
                response = self.post(card)  # refused, as a repeat
            response.raise_for_status()  # its message has the URL
            self.visit("work")
            return Charge("ch_1")

        self.charge = charge

    def visit(self, name):
        self.calls[name] += 1
        if name == self.broken:
            raise RuntimeError(SECRETS["message"])

    def hook(self, name, answer):
        return lambda *_: self.visit(name) or answer

    @contextmanager
    def watcher(self, attempt):
        self.visit("enter")
        self.reference = attempt.reference
        try:
            yield
        finally:
            self.visit("exit")

    def post(self, card):
        url = self.url.replace("//", f"//user:{SECRETS['password']}@")
        return self.client.post(
            f"{url}/{SECRETS['path']}?token={SECRETS['query']}",
            headers={"X-Api-Key": SECRETS["header"]},
            json={"card": card, "pin": SECRETS["body"], "reference": self.reference},
        )

    def take_orders(self):
        with self.journal, httpx.Client(verify=False) as self.client:
            for order, fault in FAULTS.items():
                with FaultServer(fault) as server:
                    self.url = server.url
                    for card in (SECRETS["argument"], SECRETS["argument"], f"another {MARKER}"):
                        self.call(order, card)

    def call(self, order, card):
        try:
            self.charge(order, card)
        except Exception as error:
            self.raised.append(error)
            try:
                self.may_retry(error)
            except Exception as failure:
                self.raised.append(failure)


@pytest.fixture
def leaks(path, caplog, capsys, recwarn):
    """Gives each line with a secret in it, of all that the library wrote or raised."""
    caplog.set_level(logging.DEBUG, "recovery_evidence")

    def leaks(shop):
        stored = [each.read_bytes().decode("latin-1") for each in path.parent.iterdir()]
        finding = ("charge-broken", "--attempt=1", "--note=checked")
        for words in (
            *([verb, *form] for verb in ("status", "list") for form in ([], ["--json"])),
            *(["show", f"charge-{order}", *form] for order in FAULTS for form in ([], ["--json"])),
            ["recover", *finding, "--kind=unknown"],
            ["resolve", *finding, "--committed"],
            ["receipt", "charge-broken", "ch_2", "--note=checked"],
            ["withdraw", "charge-busy"],
            ["prune", "--older-than=1d"],
            *([verb] for verb in ("reconcile", "init", "restored", "release")),
            ["copy", f"--to={path}.copy"],
        ):
            main([*words, f"--journal={path}"])
        ours = [each for each in caplog.records if each.name.startswith("recovery_evidence")]
        texts = [*stored, *capsys.readouterr(), *map(logging.Formatter().format, ours)]
        texts += [str(each.message) for each in recwarn]
        for error in shop.raised:  # the application logs these, and queues store them
            texts += getattr(error, "__notes__", ())
            if type(error).__module__.startswith("recovery_evidence"):
                texts += [str(error), repr(error)]
        lines = "\n".join(texts).splitlines()
        return [line for line in lines if MARKER in line or BASIC_AUTH in line]

    return leaks


@pytest.mark.parametrize(
    "broken",
    [
        None,
        "on_change",
        *(pytest.param(each, marks=pytest.mark.large) for each in HOOKS if each != "on_change"),
    ],
)
def test_no_secret_gets_out_when_a_hook_fails(path, leaks, broken):
    (shop := Shop(path, broken)).take_orders()
    assert shop.calls[broken] if broken else set(shop.calls) == set(HOOKS)
    assert leaks(shop) == []


@pytest.mark.large
@pytest.mark.parametrize(
    "step", ["started", "marked", "interrupted", "completed", "resolved_committed", "hook_failed"]
)
def test_no_secret_gets_out_when_a_step_cannot_be_stored(path, leaks, monkeypatch, step):
    swap, refused = SqliteStore.swap, []

    def swap_or_fail(store, name, before, record, event, *more, **options):
        if event.name == step:
            refused.append(name)
            raise JournalError("the disk is full")
        return swap(store, name, before, record, event, *more, **options)

    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "swap", swap_or_fail)
        (shop := Shop(path, "retry_if" if step == "hook_failed" else None)).take_orders()
    assert refused
    assert leaks(shop) == []


def test_the_search_finds_a_secret_that_the_caller_asked_to_store(path, leaks):
    (shop := Shop(path, describe=str)).take_orders()
    assert any(
        line.startswith("    - HTTPStatusError") and SECRETS["query"] in line
        for line in leaks(shop)
    )
