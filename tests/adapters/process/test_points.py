"""Python children that speak through our helpers, and a kill at each of a child's points."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from recovery_evidence import TerminalCategory, decide
from recovery_evidence.adapters import process
from tests.support import BEFORE, MAYBE, QUARANTINE, ROOT, SAFE, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere no kill is safe")
DONE, FAILURE, INJECTED, OBSERVED, _ = TerminalCategory


def child(code):
    return [sys.executable, "-c", f"from recovery_evidence.adapters import process\n{code}"]


def shell(*lines):
    return ["sh", "-c", "; ".join(f"echo '{line}' >&3; read -r ok <&3" for line in lines)]


WRITER = child("""
process.point("before")
process.effect()
open("commit", "x")
process.point("après")
process.done()""")


@pytest.mark.parametrize(("child_marks", "before"), [(True, SAFE), (False, QUARANTINE)])
def test_kill_at_each_point_resets_the_state_and_kills_at_every_point(
    tmp_path, child_marks, before
):
    commit = tmp_path / "commit"
    kills = process.kill_at_each_point(
        WRITER,
        timeout=60,
        child_marks=child_marks,
        before_each=lambda: commit.unlink(missing_ok=True),
        cwd=tmp_path,
    )
    assert [
        (point, result.outcome.category, decide(result.outcome.evidence), commit.exists())
        for point, result in kills
    ] == [("before", INJECTED, before, False), ("après", INJECTED, QUARANTINE, True)]


def test_a_point_that_is_passed_twice_is_killed_at_its_first():
    kills = process.kill_at_each_point(shell("point a", "point b", "point a"), timeout=60)
    assert [(point, result.points) for point, result in kills] == [("a", ("a",)), ("b", ("a", "b"))]


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        (["true"], "passed no point"),
        (["sh", "-c", "echo 'point a' >&3; echo broken >&2; exit 3"], "status 3.*broken"),
    ],
)
def test_kill_at_each_point_refuses_a_child_that_fails_or_has_no_points(argv, problem):
    with pytest.raises(RuntimeError, match=problem):
        next(process.kill_at_each_point(argv, timeout=60))


@pytest.mark.parametrize("options", [{"timeout": None}, {"before_each": 1}, {"child_marks": 1}])
def test_kill_at_each_point_refuses_bad_arguments_before_the_first_run(options):
    with pytest.raises(TypeError, match=f"^{next(iter(options))}: expected"):
        process.kill_at_each_point(["true"], **{"timeout": 60} | options)


def test_the_name_that_a_child_gives_to_failed_is_the_first_cause():
    outcome = process.run(child("process.failed('Declined')"), timeout=60, child_marks=True).outcome
    assert (outcome.category, outcome.evidence.effect) == (FAILURE, BEFORE)
    assert [cause.name for cause in outcome.evidence.causes] == ["Declined"]


def test_a_childs_functions_do_nothing_without_an_observer(tmp_path):
    result = process.run(WRITER, timeout=60, cwd=tmp_path)
    assert (result.outcome.category, result.points, result.stderr) == (DONE, (), b"")
    assert (tmp_path / "commit").exists()


@pytest.mark.parametrize("say", [process.point, process.failed])
@pytest.mark.parametrize("name", ["", "a\neffect", " a", "x" * 257, None])
def test_a_name_that_the_protocol_cannot_carry_is_refused(say, name):
    with pytest.raises(TypeError if name is None else ValueError, match="^name: expected"):
        say(name)


def test_a_childs_threads_and_forks_can_all_send_lines():
    code = """
import os
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    list(pool.map(process.point, map(str, range(400))))
if os.fork() == 0:
    process.effect()
    os._exit(0)
os.wait()"""
    result = process.run(child(code), timeout=60, child_marks=True)
    assert sorted(map(int, result.points)) == list(range(400))
    assert (result.returncode, result.outcome.evidence.effect) == (0, MAYBE)


@pytest.mark.parametrize(
    "opening",
    ["pass", "own = open('own', 'w')", "import socket; own = socket.socketpair()"],
    ids=["closed", "a file", "another socket"],
)
def test_a_subprocess_without_the_socket_stops_and_writes_nowhere(tmp_path, opening):
    inner = child(f"{opening}\nprocess.effect()\nopen('commit', 'w')")
    outer = [sys.executable, "-c", f"import subprocess; subprocess.run({inner!r})"]
    result = process.run(outer, timeout=60, child_marks=True, cwd=tmp_path)
    assert b"pass_fds" in result.stderr
    assert [each.name for each in tmp_path.iterdir() if each.stat().st_size] == []
    assert not (tmp_path / "commit").exists()


CUT_SHORT = """
import signal
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
try:
    process.point("a")
except ZeroDivisionError:
    print(flush=True)
"""


@pytest.mark.parametrize("cut_short", [False, True], ids=["no reply", "an earlier line's reply"])
def test_a_child_without_a_reply_exits_even_under_except_exception(tmp_path, cut_short):
    code = "try: process.effect()\nexcept Exception: pass\nopen('commit', 'w')"
    ours, theirs = socket.socketpair()
    with subprocess.Popen(
        child(CUT_SHORT * cut_short + code),
        env=os.environ | {"RECOVERY_EVIDENCE_FD": str(theirs.fileno())},
        pass_fds=[theirs.fileno()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as speaker:
        with ours, theirs:
            assert ours.recv(99) == (b"point a\n" if cut_short else b"effect\n")
            if cut_short:
                speaker.send_signal(signal.SIGUSR1)
                ours.sendall(b"ok\n")
                speaker.stdout.readline()
        assert b"did not reply" in speaker.stderr.read()
    assert (speaker.returncode, (tmp_path / "commit").exists()) == (1, False)


@pytest.mark.large
def test_the_example_harness_catches_a_writer_that_marks_too_late(tmp_path):
    source = (ROOT / "docs/examples/crash_harness.py").read_text()
    (tmp_path / "late.py").write_text(source.replace("    process.effect()\n", ""))
    result = python(tmp_path / "late.py")
    assert result.returncode == 1
    assert result.stderr == "wrong: safe at committed, but the order was committed\n"
