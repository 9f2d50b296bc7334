"""Mutation testing of the domain and the state machine, gated on the results.

Run `python -m tests.search.mutate`, with the `search` dependency group. It works on a copy.
mutmut exits 0 whatever survives, and skips properties and module constants, so this reads its
results, adds those mutants itself, and fails on any survivor that is not listed as equivalent.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from fnmatch import fnmatch
from pathlib import Path

from tests.support import ROOT

# Pieces of mutated lines that cannot change behaviour, each with its reason.
EQUIVALENT = {
    "(text is None) and False": "None then fails inside the try, which also gives None",
    "(describe is None) and False": "calling None fails inside the try, which also gives None",
    "InterruptionKind.UNKNOWN, facts, marked=None)": "None is as false as False",
    "_finding(record, cleanup, committed=None)": "None is as false as False",
    "len(frames) >= len(kept)": "with no frame dropped, the caller's own is among those kept",
    'cleanup = ""': "an empty text is as false as None",
}

MACHINE, MODEL = "recording/_core/machine.py", "recording/_core/model.py"

# What mutmut skips: (file, original, mutated).
EXTRA = [
    ("_values.py", "return facts.context_closed and", "return"),
    ("_values.py", "and facts.resources_reclaimed and", "and"),
    ("_values.py", " and facts.evidence_finalized", ""),
    ("_rule.py", "_REMEDIES[self]", "_REMEDIES[QuarantineReason.ATTEMPT_MISMATCH]"),
    ("_rule.py", ".INTERRUPTED_BEFORE_EXTERNAL_EFFECT\n", ".MAY_HAVE_COMMITTED\n"),
    (
        "_rule.py",
        "_SAFE = RetryDisposition.SAFE_TO_RETRY",
        "_SAFE = RetryDisposition.QUARANTINE_REQUIRED",
    ),
    ("_rule.py", "= RetryDisposition.QUARANTINE_REQUIRED", "= RetryDisposition.SAFE_TO_RETRY"),
    ("_outcomes.py", '_CLEAN = "clean"', '_CLEAN = "X"'),
    (MACHINE, "    cleanup=NO_FACTS,", "    cleanup=UNFINALIZED,"),
    (MACHINE, ".MAY_HAVE_COMMITTED,\n", ".INTERRUPTED_BEFORE_EXTERNAL_EFFECT,\n"),
    (MACHINE, "kind=InterruptionKind.UNKNOWN,", "kind=InterruptionKind.ERROR,"),
    (
        MACHINE,
        "NEW = Record(state=OperationState.READY)",
        "NEW = Record(state=OperationState.RUNNING)",
    ),
    (
        MACHINE,
        "LOST = Record(state=OperationState.QUARANTINED",
        "LOST = Record(state=OperationState.READY",
    ),
    (MODEL, "marked: bool = False", "marked: bool = True"),
    (MODEL, "known_committed: bool = False", "known_committed: bool = True"),
    (MODEL, "has_own_receipt: bool = False", "has_own_receipt: bool = True"),
    (MODEL, 'form: ReceiptForm = "unknown"', 'form: ReceiptForm = "text"'),
    (MODEL, "None else self.receipt.text", "None else self.receipt.form"),
    (MODEL, "self.read_at - self.claimed_at", "self.read_at"),
    (MODEL, "{self.steps}-{self.step_id:x}", "{self.steps}"),
]


def run(folder, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder / "src")} | variables
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def tests_pass(folder, **variables):
    settings = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["mutmut"]
    arguments = settings["pytest_add_cli_args_test_selection"] + settings["pytest_add_cli_args"]
    return run(folder, "pytest", "-x", *arguments, **variables).returncode == 0


def mutmut_survivors(folder, patterns):
    result = run(folder, "mutmut", "run", "--max-children=1", *patterns)
    exit_codes = {}
    for meta in folder.glob("mutants/**/*.meta"):
        exit_codes |= json.loads(meta.read_text())["exit_code_by_key"]
    exit_codes = {
        name: code
        for name, code in exit_codes.items()
        if any(fnmatch(name, pattern) for pattern in patterns)
    }
    if not exit_codes or None in exit_codes.values() or not tests_pass(folder / "mutants"):
        output = result.stdout[-2000:] + result.stderr[-2000:]
        sys.exit(f"mutmut did not finish, or the tests fail unmutated:\n{output}")
    print(len(exit_codes), "mutants from mutmut", flush=True)
    # 1 is a kill, and 0 a survivor. A timeout or a crash may be the machine's fault, so try again.
    for name in (name for name, code in exit_codes.items() if code != 1):
        if exit_codes[name] == 0 or tests_pass(folder / "mutants", MUTANT_UNDER_TEST=name):
            diff = run(folder, "mutmut", "show", name).stdout.splitlines()
            yield f"{name}: " + " ".join(line[1:].strip() for line in diff if line.startswith("+ "))


def extra_survivors(folder, extra):
    print(len(extra), "more for properties and constants", flush=True)
    for name, original, mutated in extra:
        path = folder / "src" / "recovery_evidence" / name
        source = path.read_text()
        if source.count(original) != 1:
            sys.exit(f"{original!r} does not stand exactly once in {name}")
        path.write_text(source.replace(original, mutated))
        if tests_pass(folder, PYTHONDONTWRITEBYTECODE="1"):
            yield f"{name}: {mutated}"
        path.write_text(source)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--core", action="store_true", help="leave the domain out")
    only_core = parser.parse_args().core
    extra = [each for each in EXTRA if each[0] in (MACHINE, MODEL) or not only_core]
    patterns = ["*._core.*" if only_core else "*"]
    os.nice(5)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for part in ("src", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        survivors = [*mutmut_survivors(copy, patterns), *extra_survivors(copy, extra)]
    harmful = [each for each in survivors if not any(piece in each for piece in EQUIVALENT)]
    print(len(survivors) - len(harmful), "survivors are equivalent")
    print(len(harmful), "survivors change behaviour", *harmful, sep="\n" if harmful else " ")
    sys.exit(bool(harmful))
