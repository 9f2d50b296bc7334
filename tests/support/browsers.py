"""Real Chromium behind one face for Playwright's two APIs, and a site that counts commits."""

import asyncio
import contextvars
import inspect
import os
import signal
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from playwright import async_api, sync_api

from recovery_evidence import InterruptionKind
from recovery_evidence.adapters import httpx as watched_httpx
from recovery_evidence.adapters.playwright import watch
from tests.support import find_chromium
from tests.support.fault_server import Listener, answer, client_tls, read_body, read_head

CRASH = InterruptionKind.RENDERER_CRASH
EXIT = InterruptionKind.BROWSER_PROCESS_EXIT
CLOSE = InterruptionKind.FORCED_CONTEXT_CLOSE
KINDS = (CRASH, EXIT, CLOSE)

sync_only = pytest.mark.parametrize("driver", ["sync"], indirect=True)
async_only = pytest.mark.parametrize("driver", ["async"], indirect=True)

# Chromium looks up its maker's hosts unless it is told that no name resolves.
FLAGS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FORM = "<form method=post action=/order><button>Buy</button></form>"
PAGES = {
    "/": FORM,
    "/autosave": "<input oninput=\"fetch('/order', {method: 'POST'})\">",
    "/ticker": "<script>setInterval(() => fetch('/order', {method: 'POST'}), 20)</script>",
    "/socket": "<script>new WebSocket('ws://' + location.host + '/feed')</script>",
}


def loopback_client(library=httpx, **options):
    """A proxy is not bound by Chromium's flags, so `stay_on_loopback` guards what it forwards."""
    return library.Client(**{"verify": client_tls()} | options)


def is_get(request):
    return request.method == "GET"


def forwarding(client, **hooks):
    """What a test passes as `through`."""
    return watched_httpx.watch(client, **{"harmless": is_get} | hooks)


class Site(Listener):
    def __init__(self):
        super().__init__()
        self.committed = []
        self.drop_next = False
        self.open()

    def serve(self, connection):
        with connection.makefile("rb") as stream:
            while (head := read_head(stream)) and read_body(stream, head[2]):
                if head[0] == "POST":
                    self.committed.append(head[1])
                    if self.drop_next:
                        self.drop_next = False
                        return
                page = PAGES.get(head[1], "<p>Thanks</p>").encode()
                answer(connection, 200, "Content-Type: text/html", body=page)


class Driver(ExitStack):
    """Pass every Playwright call through `do`, which awaits it if it has to."""

    def __init__(self, api):
        super().__init__()
        self.is_async = api == "async"
        self.browser, self.task_context = None, contextvars.Context()
        if self.is_async:
            self.runner = self.enter_context(asyncio.Runner())
        manager = async_api.async_playwright() if self.is_async else sync_api.sync_playwright()
        self.playwright = self.do(manager.start())
        self.callback(lambda: self.do(self.playwright.stop()))

    def do(self, result):
        async def wait():
            return await result

        if inspect.isawaitable(result):
            return self.runner.run(wait(), context=self.task_context)
        return result

    def launch(self):
        if self.browser is None or not self.browser.is_connected():
            launching = self.playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
            self.browser = self.do(launching)
        return self.browser

    def watch(self, **options):
        return watch(self.launch(), **options)

    @contextmanager
    def attempt(self, operation, *watchers, lease=None):
        gate = operation.attempt(*watchers, lease=lease)
        if not self.is_async:
            with gate as attempt:
                yield attempt
            return
        self.task_context = contextvars.Context()
        attempt = self.do(gate.__aenter__())
        try:
            yield attempt
        except BaseException as error:
            self.do(gate.__aexit__(type(error), error, error.__traceback__))
            raise
        self.do(gate.__aexit__(None, None, None))

    @contextmanager
    def expecting(self, expectation):
        """For `page.expect_...()`, which under the async API must be made on the loop."""
        if not self.is_async:
            with expectation() as event:
                yield event
            return

        async def enter():
            manager = expectation()
            return manager, await manager.__aenter__()

        manager, event = self.do(enter())
        yield event
        self.do(manager.__aexit__(None, None, None))

    def visit(self, context, url):
        page = self.do(context.new_page())
        self.do(page.goto(url))
        return page

    def pids(self, process_type):
        session = self.do(self.browser.new_browser_cdp_session())
        processes = self.do(session.send("SystemInfo.getProcessInfo"))["processInfo"]
        self.do(session.detach())
        return [each["id"] for each in processes if process_type in each["type"]]

    def prepare(self, kind, page):
        """Gives a function that really causes the interruption."""
        if kind is CLOSE:
            return lambda: self.do(page.context.close())
        pids = self.pids("renderer" if kind is CRASH else "browser")
        return lambda: send(signal.SIGKILL, pids)

    def hang(self, page):
        self.do(page.evaluate("new Promise(() => {})"))


def send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def race_by_hand(driver, operation, kind, delay):
    """Interrupt `delay` seconds after a submitting click begins. Gives the site's commits."""
    watcher = driver.watch(manual_marks=True)
    with Site() as site:
        with suppress(sync_api.Error), driver.attempt(operation, watcher) as attempt:
            page = driver.visit(watcher.context(attempt), site.url)
            interrupt = driver.prepare(kind, page)
            attempt.begin_effect()
            driver.do(page.evaluate("setTimeout(() => document.querySelector('button').click())"))
            time.sleep(delay)
            interrupt()
            driver.hang(page)
        time.sleep(0.05)  # for a request that is still on its way
        return len(site.committed)


def race_through(driver, through, operation, site, kind, delay):
    """The same behind the relay, with no mark by hand. A delay of None makes no click."""
    watcher = driver.watch(through=through)
    with suppress(sync_api.Error), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        interrupt = driver.prepare(kind, page)
        if delay is not None:
            driver.do(page.evaluate("setTimeout(() => document.querySelector('button').click())"))
            time.sleep(delay)
        interrupt()
        driver.hang(page)
    time.sleep(0.05)  # for a request that is still on its way
    return len(site.committed)
