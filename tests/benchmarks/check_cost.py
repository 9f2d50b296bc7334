"""How long `check_http(..., crashes=True)` takes for one write, and for ten.

Run `python -m tests.benchmarks.check_cost`. The client never sleeps, and retries with a stable key,
so that every case has all its calls. It gives up at once in the cases with silence, where a real
client would add its own timeout for each write.
"""

import argparse
import time
from functools import partial

import httpx

from recovery_evidence.testing import check_http
from tests.support import checks

ROUNDS = 3
SILENCE_SECONDS = 0.01


def post_with_http_client(service, path, headers, timeout):
    checks.post(service, path, headers=headers, timeout=timeout)


def post_with_httpx(service, path, headers, timeout):
    options = {"headers": headers, "timeout": timeout, "verify": False, "trust_env": False}
    httpx.post(service.url + path, content=service.name, **options).raise_for_status()


def seconds_to_check(post, writes):
    def run(service):
        for number in range(writes):
            headers = {"Idempotency-Key": f"{service.name}-{number}"}
            try:
                post(service, f"/steps/{number}", headers, timeout())
            except Exception:
                post(service, f"/steps/{number}", headers, checks.PATIENT_SECONDS)

    with checks.timeout_for_each_case(SILENCE_SECONDS) as timeout:
        started_at = time.perf_counter()
        report = check_http(run, idempotency_key="Idempotency-Key", crashes=True)
        seconds = time.perf_counter() - started_at
    assert report.cases == 1 + 14 * writes
    return seconds


def verdict(figure, limit, unit):
    return f"{limit}{unit} {'ok' if figure <= limit else 'MISSED'}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=10, help="the size of the larger check")
    writes = parser.parse_args().writes
    for client, post in (("http.client", post_with_http_client), ("httpx", post_with_httpx)):
        one = min(map(partial(seconds_to_check, post), [1] * ROUNDS))
        many = seconds_to_check(post, writes)
        print(f"{client}, 1 write: {one:.2f} s  {verdict(one, 2, ' s')}")
        growth = f"{many / one:.1f}x  {verdict(many / one, writes**2, 'x')}"
        print(f"{client}, {writes} writes: {many:.2f} s = {growth}", flush=True)
