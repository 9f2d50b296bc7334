"""Temporal's dev server, of the test's own, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from tests.support import wait_until
from tests.support.fault_server import HOST

SETTING = "RECOVERY_EVIDENCE_TEMPORAL"
SETTINGS = {
    "frontend.enableServerVersionCheck": "false",
    "history.timerProcessorMaxTimeShift": '"0.05s"',  # by default no timer fires within a second
}


def require_temporal():
    """The program's path. Without it the test skips, or fails under CI."""
    usual = os.path.expanduser("~/.temporalio/bin")
    path = (
        os.environ.get(SETTING) or shutil.which("temporal") or shutil.which("temporal", path=usual)
    )
    if path is None:
        reason = f"no temporal on PATH or in its usual place, and {SETTING} is not set"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path


@contextmanager
def temporal_server():
    """Gives its address."""
    program = require_temporal()
    with socket.socket() as reserved, tempfile.TemporaryDirectory() as home:
        # While this socket is bound, no other test gets the port. Temporal can still listen on it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((HOST, 0))
        port = reserved.getsockname()[1]
        command = [program, "server", "start-dev", "--headless", f"--ip={HOST}", f"--port={port}"]
        command += [f"--dynamic-config-value={key}={value}" for key, value in SETTINGS.items()]
        environment = {"HOME": home, "TEMPORAL_VERSION_CHECK_DISABLED": "true"}
        health = [program, "operator", "namespace", "describe", f"--address={HOST}:{port}"]

        def is_ready():
            assert server.poll() is None, "temporal exited"
            return not subprocess.run(health, env=environment, capture_output=True).returncode

        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(is_ready, 90)
                yield f"{HOST}:{port}"
            finally:
                server.kill()
