"""A real redis-server of the test's own, on loopback, that keeps nothing."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack

import pytest

from tests.support import wait_until
from tests.support.fault_server import HOST


def require_redis_server():
    """The program's path. Without it the test skips, or fails under CI."""
    path = shutil.which("redis-server")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no redis-server on PATH")
    return path


class RedisServer(ExitStack):
    """Answers at `url`, or `address`, until the end of its `with` block."""

    def __enter__(self):
        program = require_redis_server()
        with ExitStack() as stack:
            # While this socket is bound, no other test gets the port. Redis can still listen on it.
            reserved = stack.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind((HOST, 0))
            self.address = reserved.getsockname()
            self.port = self.address[1]
            self.url = f"redis://{HOST}:{self.port}"
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            options = ["--bind", HOST, "--port", str(self.port), "--dir", folder, "--save", ""]
            self.process = subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
            stack.enter_context(self.process)
            stack.callback(self.process.kill)
            wait_until(self.is_listening)
            self.push(stack.pop_all())
        return self

    def is_listening(self):
        assert self.process.poll() is None, "redis-server exited"
        with socket.socket() as probe:
            return probe.connect_ex(self.address) == 0
