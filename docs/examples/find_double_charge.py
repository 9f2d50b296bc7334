"""`check_http` finds the double charge in an ordinary retry loop, and passes the mended loop.

It needs the `testing` extra and nothing else. All its traffic stays on loopback.
"""

import json
from http.client import HTTPException
from urllib.request import Request, urlopen

from recovery_evidence import testing


def charge(url, order, headers):
    request = Request(f"{url}/charges", json.dumps({"order": order}).encode(), headers)
    for tries_left in (2, 1, 0):
        try:
            with urlopen(request, timeout=1) as response:
                return json.load(response)
        except (OSError, HTTPException):
            if not tries_left:
                raise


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
print(testing.check_http(mended, idempotency_key="Idempotency-Key"))
