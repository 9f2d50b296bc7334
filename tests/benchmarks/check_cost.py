"""How long `check_http` takes for one write and for ten, with and without crashes.

Run `python -m tests.benchmarks.check_cost`. The client has its own `https://` address, a timeout of
a minute, and pauses of 5 to 20 seconds. It retries with a stable key, so it meets every case.
"""

import argparse
import time
from functools import partial

import httpx
import urllib3

from recovery_evidence.testing import check_http
from tests.support.loopback import stay_on_loopback

HOST = "api.bank.test"
ROUNDS = 3
LIMIT_SECONDS = {False: 2, True: 4}  # for one write, by `crashes`


def post_with_urllib3(pool, url, key):
    return pool.request("POST", url, headers={"Key": key}, timeout=60, retries=False).status


def post_with_httpx(client, url, key):
    return client.post(url, headers={"Key": key}, timeout=60).status_code


def seconds_to_check(post, writes, *, crashes):
    def write(number, name):
        for pause in (5, 10, 20):
            try:
                if post(f"https://{HOST}/steps/{number}", f"{name}-{number}") == 200:
                    return
            except (httpx.TransportError, urllib3.exceptions.HTTPError):
                pass
            time.sleep(pause)
        raise ConnectionError

    def run(service):
        for number in range(writes):
            write(number, service.name)

    started_at = time.perf_counter()
    report = check_http(run, hosts=[HOST], idempotency_key="Key", crashes=crashes)
    assert report.cases >= 20 * writes
    return time.perf_counter() - started_at


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=10, help="the size of the larger check")
    writes = parser.parse_args().writes
    stay_on_loopback()
    clients = {
        "urllib3": partial(post_with_urllib3, urllib3.PoolManager()),
        "httpx": partial(post_with_httpx, httpx.Client()),
    }
    for client, post in clients.items():
        for crashes, limit in LIMIT_SECONDS.items():
            one = min(seconds_to_check(post, 1, crashes=crashes) for _ in range(ROUNDS))
            many = seconds_to_check(post, writes, crashes=crashes)
            verdict = "ok" if one <= limit else "MISSED"
            print(f"{client}, {crashes=}, 1 write: {one:.2f} s  {limit} s {verdict}")
            print(f"{client}, {crashes=}, {writes} writes: {many:.2f} s", flush=True)
