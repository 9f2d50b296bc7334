"""Release 0.2.0, taken from the repository's history and run in a process of its own."""

import io
import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import pytest

from tests.support import ROOT

COMMIT = "a175d30"

# It runs each line that it reads, and answers with one line.
_LOOP = """
import contextvars, logging, pickle, sys
from recovery_evidence import *
from recovery_evidence.recording import *
logging.disable()
for line in sys.stdin:
    try:
        answer = eval(line)
    except Exception as error:
        answer = type(error).__name__
    print(getattr(answer, "name", answer), flush=True)
"""


def extract_source(folder):
    archive = subprocess.run(["git", "archive", COMMIT, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        reason = f"this checkout has no commit {COMMIT}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


@contextmanager
def released_worker(source):
    """Gives a function that evaluates an expression there, and gives its value or error as text."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(source)}
    with subprocess.Popen([sys.executable, "-c", _LOOP], env=environment, **pipes) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert ask("DeferredJournal") == "NameError", "it imported today's source"
        yield ask
