"""From `status` to a settled operation, by pasting what the command prints into a shell."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support import python
from tests.support.fault_server import FaultServer
from tests.support.mail_server import MailServer

pytestmark = pytest.mark.large

ORDER = "17; touch pasted $(touch pasted) it's `touch pasted`"
APP = """
import os, smtplib, sys
import httpx
from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import open_journal

journal = open_journal("shop.db")
task, order, port = sys.argv[1:]
URL = f"http://127.0.0.1:{port}"

def check_price():
    httpx.post(f"{URL}/price").raise_for_status()

@journal.once("charge-{order}", watched_clients)
def charge(order: str) -> str:
    if task == "check and charge":
        check_price()
    httpx.post(f"{URL}/charges").raise_for_status()
    if task == "charge and die":
        os.kill(os.getpid(), 9)
    return "ch_1"

@journal.once("mail-{order}", watched_clients)
def mail(order: str) -> None:
    with smtplib.SMTP("127.0.0.1", int(port), "localhost") as server:
        server.sendmail("shop@shop.example", "buyer@shop.example", "Thank you")

print((mail if task == "mail" else charge)(order))
"""


class Shift:
    """A service in one folder, and a shell in another."""

    def __init__(self, folder):
        self.service, self.home = folder, folder / "home"
        self.home.mkdir()
        (folder / "app.py").write_text(APP)
        self.printed = []

    def work(self, task, server):
        """What the task returned, or None if it failed."""
        done = python("app.py", task, ORDER, server.port, cwd=self.service)
        return done.stdout.strip() if done.returncode == 0 else None

    def paste(self, line, status=0):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"cwd": self.home, "env": os.environ | {"PATH": path}, "text": True}
        done = subprocess.run(["bash", "-c", line], capture_output=True, **options)
        assert status in (None, done.returncode), done.stdout + done.stderr
        self.printed += done.stdout.splitlines()
        return done.stdout

    def status(self, status):
        line = "recovery-evidence status --journal ../shop.db --unfinished-for 0s"
        return self.paste(line, status)

    def look(self):
        return self.paste(command_after(self.status(1), "Oldest"))


def command_after(text, words):
    lines = text.splitlines()
    [line] = [after for before, after in pairwise(lines) if before.startswith(words)]
    assert line.startswith("  recovery-evidence ")
    return line


@pytest.fixture
def shift(tmp_path):
    yield (shift := Shift(tmp_path))
    shift.status(0)
    for line in set(shift.printed):
        if not line.startswith("  recovery-evidence "):
            shift.paste(line, status=None)
    assert list(shift.home.iterdir()) == []


def test_a_lost_answer(shift):
    with FaultServer("commit, reset") as bank:
        assert shift.work("charge", bank) is None
        shown = shift.look()
        assert "Request: POST 127.0.0.1: no answer\n" in shown
        assert "sent no reference" in shown
        assert "charge-17" in shift.paste(command_after(shift.status(1), "To see every"))
        said = shift.paste(command_after(shown, "If the effect happened"))
        store_a_result = command_after(said, "To store one")
        shift.paste(store_a_result, status=2)
        shift.paste(command_after(shown, "If the effect did not"), status=1)
        shift.paste(f"{store_a_result} ch_9")
        assert (shift.work("charge", bank), bank.commits) == ("ch_9", 1)


@pytest.mark.parametrize(
    ("faults", "status", "function"),
    [
        (["503"], 503, "check_price"),
        (["200", "402"], 402, "charge"),
        (["200", "429"], 429, "charge"),
    ],
    ids=["a failed price check", "a 402", "a 429"],
)
def test_a_refused_request(shift, faults, status, function):
    with FaultServer(*faults) as bank:
        assert shift.work("check and charge", bank) is None
        shown = shift.look()
        assert f"Request: POST 127.0.0.1: {status}\n" in shown
        [cause] = [line for line in shown.splitlines() if "HTTPStatusError" in line]
        assert "app.py:" in cause
        assert cause.endswith(f" in {function}")
        assert "send its task again" in shift.paste(command_after(shown, "If the effect did not"))
        assert (shift.work("charge", bank), bank.commits) == ("ch_1", 1)


def test_a_dead_worker(shift):
    with FaultServer() as bank:
        assert shift.work("charge and die", bank) is None
        running = shift.look()
        said = shift.paste(command_after(running, "If pid"), status=1)
        shift.paste(command_after(running, "If it should never"), status=1)
        shown = shift.paste(command_after(said, "It is still held"))
        shift.paste(command_after(shown, "If the effect happened") + " --receipt ch_9")
        assert (shift.work("charge", bank), bank.commits) == ("ch_9", 1)


def test_a_mail_whose_reply_was_lost(shift):
    with MailServer("deliver, hang up") as server:
        assert shift.work("mail", server) is None
        shown = shift.look()
        assert "127.0.0.1: no answer\n" in shown
        shift.paste(command_after(shown, "If the effect happened"))
        assert (shift.work("mail", server), server.delivered) == ("None", ["buyer@shop.example"])
