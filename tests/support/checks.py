"""For tests that run `check_http` or `check_tcp`."""

import json
import re
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from unittest import mock

import pytest

from recovery_evidence.testing._sockets.case import Case
from recovery_evidence.testing._sockets.faults import Action

PATIENT_SECONDS = 20


@contextmanager
def timeout_for_each_case(short_seconds=0.1):
    """Gives a function that tells `run` which timeout to give its client.

    The timeout is short only in the call that is to meet silence, so that a busy machine fails no
    other call.
    """
    cases, make_case = [], Case.__init__

    def note_case(case, script):
        cases.append(case)
        make_case(case, script)

    def timeout():
        script, is_first_call = cases[-1].script, not cases[-1].endings
        meets_silence = script and script.fault.action is Action.SILENCE and is_first_call
        return short_seconds if meets_silence else PATIENT_SECONDS

    with mock.patch.object(Case, "__init__", note_case):
        yield timeout


def failure_of(check, *arguments, **options):
    """The text of the check's failure."""
    with pytest.raises(AssertionError) as caught:
        check(*arguments, **options)
    return str(caught.value)


def failed_cases(text):
    """Every text for `only=` that a failure gives."""
    return {json.loads(literal) for literal in re.findall(r'only=(".*")$', text, re.MULTILINE)}


def on_one_line(text):
    return " ".join(text.split())


# A client that is as plain and quick as can be.


class Rejected(Exception):
    """Its argument is the status."""


def send(service, method, path, body=None, headers=None, timeout=PATIENT_SECONDS):
    address = service.url.partition("://")[2]  # the port speaks plain HTTP too, which is quicker
    with closing(HTTPConnection(address, timeout=timeout)) as connection:
        connection.request(method, path, body, headers or {})
        with connection.getresponse() as response:
            if response.status >= 400:
                raise Rejected(response.status)
            return response.read()


def post(service, path="/charges", body=None, headers=None, timeout=PATIENT_SECONDS):
    return send(service, "POST", path, body or service.name, headers, timeout)


def twice(run):
    """Tries once more after any failure of the connection."""

    def with_a_retry(service):
        try:
            return run(service)
        except (OSError, HTTPException):
            return run(service)

    return with_a_retry
