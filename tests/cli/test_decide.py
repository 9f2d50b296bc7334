import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from recovery_evidence import AttemptId, Cause, wire
from tests.support import LEAKY, MAYBE, command, make_evidence, python

SAFE = wire.dumps(make_evidence()) + "\n"
HELD = make_evidence(effect=MAYBE, cleanup=LEAKY, attempt=AttemptId(operation="pay-1", number=2))
DECIDE = [sys.executable, "-m", "recovery_evidence", "decide"]


def test_decide_exits_0_if_every_record_is_safe():
    result = command("decide", "-", input=SAFE * 2)
    assert (result.returncode, result.stdout) == (0, "safe_to_retry\t-\t-\n" * 2)


def test_decide_exits_1_for_any_quarantine_and_says_why(tmp_path):
    (tmp_path / "held.json").write_text(wire.dumps(HELD) + "\n" + SAFE, encoding="utf-16")
    result = command("decide", tmp_path / "held.json", "-", input=SAFE)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "quarantine_required\tpay-1\teffect_may_have_committed,resources_not_reclaimed",
        *["safe_to_retry\t-\t-"] * 2,
    ]


def test_decide_prints_the_verdict_attempt_and_reasons_as_json():
    assert json.loads(command("decide", "--json", "-", input=wire.dumps(HELD)).stdout) == {
        "verdict": "quarantine_required",
        "operation": "pay-1",
        "attempt": 2,
        "reasons": ["effect_may_have_committed", "resources_not_reclaimed"],
    }


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        ("", "expected at least one record"),
        ("[]", "expected at least one record"),
        (SAFE + SAFE.replace("true", '"true"'), "line 2: cleanup.context_closed: expected bool"),
    ],
)
def test_bad_input_exits_2_even_beside_safe_input(tmp_path, content, problem):
    path = tmp_path / "in.jsonl"
    if content is not None:
        path.write_text(content)
    result = command("decide", path, "-", input=SAFE)
    assert result.returncode == 2
    assert result.stderr.startswith(f"recovery-evidence: {path}: {problem}")
    assert len(result.stderr.splitlines()) == 1


def test_control_characters_are_escaped_and_any_locale_will_do():
    name = "é\n\t\x1b[2J\x9b\u202e"
    record = wire.dumps(make_evidence(attempt=AttemptId(operation=name, number=1)))
    result = command("decide", "-", input=record, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.stdout == "safe_to_retry\t\\xe9\\n\\t\\x1b[2J\\x9b\\u202e\t-\n"


def test_a_live_pipe_is_answered_line_by_line_and_a_closed_one_is_no_success():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*DECIDE, "-"], bufsize=0, **pipes) as child:
        child.stdin.write(SAFE.encode())
        assert child.stdout.readline().startswith(b"safe_to_retry")
        child.stdout.close()
        child.stdin.write(SAFE.encode())
        child.stdin.close()
        assert (child.wait(), child.stderr.read()) == (2, b"")


def test_the_command_prints_its_help_version_and_usage():
    assert command("--version").stdout == f"recovery-evidence {version('recovery-evidence')}\n"
    assert "Exit status" in command("decide", "--help").stdout
    assert command().returncode == command("decide").returncode == 2


def test_running_out_of_memory_is_status_2_and_no_traceback(tmp_path):
    code = """
import resource, sys
from recovery_evidence._cli import main
main(["decide", "-"])
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 3_000_000, -1))
sys.exit(main(["decide", sys.argv[1]]))"""
    cause = Cause(name="Error", stack=("\U0001f600" * 256,) * 32)
    record = wire.dumps(make_evidence(causes=(cause,) * 16))
    path = tmp_path / "large.json"
    path.write_text(record[:-1].ljust(4_000_000) + "}")
    assert command("decide", path).returncode == 0
    result = python("-c", code, path, input=SAFE)
    assert (result.returncode, result.stderr) == (2, "recovery-evidence: out of memory\n")
