"""`check_http` finds the double charge in an ordinary retry loop, and passes the mended loop.

It needs the `testing` extra and nothing else. All its traffic stays on loopback, and the check
waits for none of its pauses and timeouts.
"""

import json
import time
from http.client import HTTPException
from urllib.request import Request, urlopen

from recovery_evidence import testing


def charge(url, order, headers):
    request = Request(f"{url}/charges", json.dumps({"order": order}).encode(), headers)
    for tries_left in (2, 1, 0):
        try:
            with urlopen(request, timeout=30) as response:
                return json.load(response)
        except (OSError, HTTPException):
            if not tries_left:
                raise
            time.sleep(5)


def ordinary(service):
    charge(service.url, service.name, headers={})


def mended(service):
    """Every try has the same key, so a provider that honours it charges once."""
    charge(service.url, service.name, headers={"Idempotency-Key": f"charge-{service.name}"})


print("The ordinary loop:\n")
try:
    testing.check_http(ordinary)
except AssertionError as failure:
    print(failure)
else:
    raise SystemExit("The check missed the double charge.")

print("\nThe mended loop:\n")
report = testing.check_http(mended, idempotency_key="Idempotency-Key")
print(f"It passed all {report.cases} cases, and gave up only in these:")
for case, error in report.unfinished.items():
    print(f"  {case} ({error})")
