"""`once` around an ordinary client that resends by itself, against a bank on loopback.

The bank is down at first. Then it takes the charge, and hangs up without an answer.
"""

import logging
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import open_journal

charges = []


class Bank(BaseHTTPRequestHandler):
    def do_POST(self):
        charges.append(self.rfile.read(int(self.headers["Content-Length"])))


bank = HTTPServer(("127.0.0.1", 0), Bank, bind_and_activate=False)
bank.server_bind()  # it refuses connections until it is activated
folder = tempfile.TemporaryDirectory()
BANK, JOURNAL = f"http://127.0.0.1:{bank.server_port}", Path(folder.name, "payments.db")
logging.disable(logging.WARNING)

journal = open_journal(JOURNAL)  # a file's path, or a postgresql:// URL
session = requests.Session()
session.mount(BANK, HTTPAdapter(max_retries=Retry(3, allowed_methods=None)))  # it resends


@journal.once("charge-{order}", watched_clients)
def charge(order: int) -> str:
    response = session.post(f"{BANK}/charges", json={"order": order}, timeout=10)
    response.raise_for_status()
    return response.text


def call(situation):
    try:
        outcome = charge(17)
    except Exception as error:
        outcome = type(error).__name__
    state = journal.operation("charge-17").state.value
    print(f"{situation:<22}{outcome:<20}{state:<13}charges: {len(charges)}")


with folder, journal, bank:
    call("connection refused")
    bank.server_activate()
    threading.Thread(target=bank.serve_forever, daemon=True).start()
    call("answer lost, resent")
    call("called once more")
    bank.shutdown()
