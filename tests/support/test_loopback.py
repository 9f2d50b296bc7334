"""The guard on the tests' own traffic. Only audit events are raised, so nothing is ever sent."""

import socket
import sys

import pytest

from tests.support import python


@pytest.mark.parametrize("host", ["example.invalid", b"example.invalid", "127.0.0.1.invalid"])
def test_no_other_name_resolves(host):
    with pytest.raises(socket.gaierror, match="loopback only"):
        sys.audit("socket.getaddrinfo", host, 80, 0, 0, 0)


def test_no_other_address_connects_here_or_in_a_child():
    with pytest.raises(OSError, match="loopback only"):
        sys.audit("socket.connect", None, ("192.0.2.1", 80))
    child = python("-c", "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))")
    assert "loopback only" in child.stderr
