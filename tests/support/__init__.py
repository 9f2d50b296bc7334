"""Values and helpers that many tests share."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import attrs

from recovery_evidence import (
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
)

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"

SAFE = RetryDisposition.SAFE_TO_RETRY
QUARANTINE = RetryDisposition.QUARANTINE_REQUIRED
BEFORE = ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT
MAYBE = ExternalEffectDisposition.MAY_HAVE_COMMITTED
FACTS = ("context_closed", "resources_reclaimed", "evidence_finalized")
CLEAN = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=True)
LEAKY = attrs.evolve(CLEAN, resources_reclaimed=False)
NO_FACTS = CleanupFacts(context_closed=False, resources_reclaimed=False, evidence_finalized=False)


def make_evidence(**changes):
    """Safe evidence, unless `changes` say otherwise."""
    fields = {"kind": InterruptionKind.ERROR, "effect": BEFORE, "cleanup": CLEAN}
    return InterruptionEvidence(**fields | changes)


def python(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 150, "cwd": ROOT} | options
    return subprocess.run([sys.executable, *map(str, arguments)], **options)


def command(*arguments, **options):
    return python("-m", "recovery_evidence", *arguments, **options)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {condition}"
        time.sleep(0.005)


@contextmanager
def time_limit(seconds, error):
    """Raises from a signal handler. It takes pytest's alarm, so time the test out by thread."""

    def handler(*_):
        raise error

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def find_chromium():
    return os.environ.get("RECOVERY_EVIDENCE_CHROMIUM") or shutil.which("chromium")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False
