"""Load a page of 50 resources through the relay and without it, in real Chromium.

Run `python -m tests.benchmarks.browser_cost`. Each load has a fresh context, so it pays for its
connections and finds nothing in a cache. The site runs in a process of its own.
"""

import argparse
import logging
import statistics
import time

from recovery_evidence.recording import MemoryJournal
from tests.adapters.playwright.shop import Shop
from tests.support import forks
from tests.support.browsers import Driver, forwarding, loopback_client
from tests.support.fault_server import server_tls
from tests.support.loopback import stay_on_loopback


def serve(pipe):
    with Shop() as plain, Shop(tls=True) as secure:
        pipe.send({"HTTP": plain.url, "TLS": secure.url})
        pipe.recv()


def seconds_to_load(context, url):
    page = context.new_page()
    start = time.perf_counter()
    page.goto(f"{url}/gallery")
    seconds = time.perf_counter() - start
    assert page.evaluate("window.loaded") == 50
    return seconds


def load_both_ways(browser, watcher, url):
    with browser.new_context(ignore_https_errors=True) as context:
        direct = seconds_to_load(context, url)
    with MemoryJournal().operation("visit").attempt(watcher) as attempt:
        return direct, seconds_to_load(watcher.context(attempt), url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=int, default=15, help="for each way and scheme")
    loads = parser.parse_args().loads
    stay_on_loopback()
    logging.getLogger("recovery_evidence").setLevel(logging.ERROR)
    server_tls()  # before the fork, so that both processes have the same certificate authority
    ours, theirs = forks.FORK.Pipe()
    site = forks.start(lambda: serve(theirs))
    print("| Site | Without the relay | Through the relay | Ratio |")
    print("|---|--:|--:|--:|")
    with Driver("sync") as driver, loopback_client() as client:
        watcher = driver.watch(through=forwarding(client))
        for scheme, url in ours.recv().items():
            _, *pairs = (load_both_ways(driver.browser, watcher, url) for _ in range(1 + loads))
            direct, relayed = (statistics.median(each) * 1e3 for each in zip(*pairs, strict=True))
            print(f"| {scheme} | {direct:.0f} ms | {relayed:.0f} ms | {relayed / direct:.2f} |")
    ours.send("stop")
    forks.finish(site)
