"""A browser buys once, although its first page fails to load and its next renderer crashes.

Nothing here marks by hand: every request of the page passes the watcher's relay.
It needs the `playwright` extra. Pass the path of a Chromium, or leave it out to use Playwright's.
"""

import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import Error, sync_playwright

from recovery_evidence.adapters import http_rules
from recovery_evidence.adapters.playwright import watch
from recovery_evidence.recording import SqliteJournal, require_attempt

# This keeps the example on this machine, as Chromium calls its maker's hosts by itself.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


class Shop(BaseHTTPRequestHandler):
    """It is down for its first visitor, and takes any order that it gets."""

    is_up = False
    orders = 0

    def do_GET(self):
        was_up, Shop.is_up = Shop.is_up, True
        if was_up:
            self.answer(200, "<form method=post action=/order><button>Buy</button></form>")
        else:
            self.answer(503, "Try again later")

    def do_POST(self):
        Shop.orders += 1
        self.answer(200, f"<h1>Thanks for order {Shop.orders}</h1>")

    def answer(self, status, page):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(page.encode())

    def log_message(self, *_):
        pass


def main(browser, journal, url):
    watcher = watch(browser)
    # Our promise: a GET changes nothing at this shop. Any other request marks the attempt.
    rules = http_rules(harmless=lambda request: request.method == "GET")

    @journal.once("buy-{order}", watcher, rules, lease=60)
    def buy(order: str) -> str:
        attempt = require_attempt()
        page = watcher.context(attempt).new_page()
        if not page.goto(url).ok:
            raise ConnectionError("the shop is down")
        if attempt.id.number == 2:
            page.goto("chrome://crash")  # stands for any crash of the renderer
        page.click("text=Buy")
        return page.inner_text("h1")

    # The journal lets a try in only if the last one is known to have bought nothing. Otherwise
    # `buy` raises QuarantinedError, which ends this loop.
    for number in (1, 2, 3):
        try:
            print(f"attempt {number}: {buy('A17')}")
            break
        except (ConnectionError, Error):
            operation = journal.operation("buy-A17")
            print(f"attempt {number}: {operation.evidence.kind.value}, {operation.state.value}")
    print(f"asked again: {buy('A17')}")
    print(f"orders counted by the shop: {Shop.orders}")


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Shop)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        executable = sys.argv[1] if len(sys.argv) > 1 else None
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS)
        with SqliteJournal(Path(folder, "journal.db")) as journal:
            main(browser, journal, f"http://127.0.0.1:{server.server_port}")
