"""Real children, in Python and in shell. Files and /proc are the truth."""

import dataclasses
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import attrs
import pytest

from recovery_evidence import InterruptionKind, TerminalCategory, decide
from recovery_evidence.adapters import process
from recovery_evidence.adapters.process import _child
from recovery_evidence.adapters.process._protocol import ProtocolError, Reader
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptSealedError,
    MemoryJournal,
    SqliteJournal,
    manual,
)
from tests.support import (
    BEFORE,
    CLEAN,
    LEAKY,
    MAYBE,
    NO_FACTS,
    QUARANTINE,
    ROOT,
    SAFE,
    is_alive,
    python,
    time_limit,
    wait_until,
)
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Worker,
    events,
    fail,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
DONE, FAILURE, INJECTED, OBSERVED, VANISHED = TerminalCategory
EXIT, TIMEOUT = InterruptionKind.PROCESS_EXIT, InterruptionKind.TIMEOUT

SHELL = (
    'say() { echo "$1" >&$RECOVERY_EVIDENCE_FD; read -r ok <&$RECOVERY_EVIDENCE_FD || exit 9; }\n'
)
PYTHON = """import os, sys, time
fd = int(os.environ["RECOVERY_EVIDENCE_FD"])
def say(line):
    os.write(fd, line.encode() + b"\\n")
    os.read(fd, 16) or sys.exit(9)
"""
STEPS = {
    "die": ("kill -9 $$", "os.kill(os.getpid(), 9)"),
    "hang": ("sleep 60", "time.sleep(60)"),
    "exit 3": ("exit 3", "sys.exit(3)"),
    "commit": (": >commit", "open('commit', 'w')"),
    "kill observer": ("kill -9 $PPID", "os.kill(os.getppid(), 9)"),
    "pid": ("echo $$", "print(os.getpid(), flush=True)"),
}


def shell(script):
    return ["sh", "-c", SHELL + script]


def in_python(code):
    return [sys.executable, "-S", "-c", PYTHON + code]


@pytest.fixture(params=["shell", "python"])
def child(request):
    """Each step is one of STEPS, or a line to say."""

    def child(*steps):
        if request.param == "shell":
            return shell("\n".join(STEPS[s][0] if s in STEPS else f"say '{s}'" for s in steps))
        return in_python("\n".join(STEPS[s][1] if s in STEPS else f"say({s!r})" for s in steps))

    return child


@pytest.fixture
def run(tmp_path):
    defaults = {"timeout": 30, "child_marks": True, "cwd": tmp_path}
    return lambda argv, **options: process.run(argv, **defaults | options)


def test_a_child_that_completed_its_operation_is_not_run_again(run, child, operation, tmp_path):
    argv = child("point a", "effect", "commit", "point b c", "done")
    result = run(argv, operation=operation)
    assert (result.outcome.category, result.returncode, result.points) == (DONE, 0, ("a", "b c"))
    assert (result.outcome.attempt, operation.state) == (operation.history[0].id, COMPLETED)
    assert operation.history[0].category is DONE
    (tmp_path / "commit").unlink()
    with pytest.raises(AlreadyCompletedError):
        run(argv, operation=operation)
    assert not (tmp_path / "commit").exists()


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    ("steps", "options", "category", "kind", "returncode", "causes"),
    [
        (
            ["failed Declined", "failed B", "exit 3"],
            {},
            FAILURE,
            InterruptionKind.ERROR,
            3,
            ["Declined", "exit status 3"],
        ),
        (["point p", "commit"], {"kill_at": "p"}, INJECTED, EXIT, -9, ["SIGKILL"]),
        (["point p", "die"], {}, OBSERVED, EXIT, -9, ["SIGKILL"]),
        (["hang"], {"timeout": 0.8}, OBSERVED, TIMEOUT, -9, ["SIGKILL"]),
        (["point p"], {}, OBSERVED, EXIT, 0, []),
    ],
    ids=["structured error", "injected kill", "foreign kill", "timeout", "exit 0 without done"],
)
def test_each_way_that_a_child_can_end_gives_its_category_and_evidence(
    run, child, path, tmp_path, marked, steps, options, category, kind, returncode, causes
):
    operation = SqliteJournal(path).operation("job")
    result = run(child(*["effect"] * marked, *steps), operation=operation, **options)
    evidence = result.outcome.evidence
    assert (result.outcome.category, result.returncode) == (category, returncode)
    assert (evidence.kind, [cause.name for cause in evidence.causes]) == (kind, causes)
    assert (evidence.effect, evidence.cleanup) == (MAYBE if marked else BEFORE, CLEAN)
    assert (operation.evidence, operation.state) == (evidence, QUARANTINED if marked else READY)
    assert SqliteJournal(path).operation("job").history[0].category is category
    assert not (tmp_path / "commit").exists()


def test_only_the_category_tells_an_injected_kill_from_a_foreign_one(run, operation):
    run(shell("say 'point p'"), kill_at="p", operation=operation)
    run(shell("kill -9 $$"), operation=operation)
    fail(operation, marked=False)
    injected, foreign, unobserved = operation.history
    assert attrs.evolve(injected.evidence, attempt=foreign.id) == foreign.evidence
    assert (injected.category, foreign.category, unobserved.category) == (INJECTED, OBSERVED, None)


def test_kill_at_works_without_child_marks_and_is_then_never_safe(run, child, tmp_path):
    operation = MemoryJournal().operation("job")
    argv = child("point a", "commit", "point b")
    result = run(argv, child_marks=False, kill_at="b", operation=operation)
    assert (result.outcome.category, result.points) == (INJECTED, ("a", "b"))
    assert (tmp_path / "commit").exists()
    assert (decide(result.outcome.evidence), operation.state) == (QUARANTINE, QUARANTINED)


@pytest.mark.parametrize(("line", "category"), [("point a", DONE), ("failed Declined", FAILURE)])
def test_without_child_marks_exit_0_is_success_unless_the_child_said_failed(run, line, category):
    with pytest.raises(process.KillPointNotReachedError) as caught:
        run(shell(f"say '{line}'"), child_marks=False, kill_at="b")
    assert caught.value.result.outcome.category is category


def test_a_child_has_no_socket_without_child_marks_or_kill_at(run):
    assert run(["test", "-S", "/proc/self/fd/3"], child_marks=False).returncode == 1
    assert run(["test", "-S", "/proc/self/fd/3"]).returncode == 0


def test_a_default_timeout_for_sockets_does_not_reach_the_child(run):
    socket.setdefaulttimeout(30)
    try:
        result = run(in_python("print(os.get_blocking(fd)); say('done')"))
    finally:
        socket.setdefaulttimeout(None)
    assert (result.outcome.category, result.stdout) == (DONE, b"True\n")


def test_a_child_that_says_done_and_exits_3_is_marked_and_not_completed(run, child):
    result = run(child("done", "exit 3"))
    assert (result.outcome.category, result.outcome.evidence.effect) == (OBSERVED, MAYBE)


def test_the_observers_death_is_a_disappearance(run, child, operation):
    result = run(child("pid", "point p", "kill observer", "hang"), operation=operation)
    evidence = result.outcome.evidence
    assert (result.outcome.category, result.returncode) == (VANISHED, None)
    assert (evidence.kind, evidence.cleanup, evidence.causes) == (
        InterruptionKind.UNKNOWN,
        NO_FACTS,
        (),
    )
    assert (operation.state, operation.evidence) == (QUARANTINED, evidence)
    assert operation.history[0].category is VANISHED
    wait_until(lambda: not is_alive(int(result.stdout)))


def test_a_child_is_stopped_however_early_its_observer_dies(run, tmp_path, monkeypatch):
    script = tmp_path / "dies_after_the_spawn.py"
    script.write_text(f"""import os, runpy, subprocess
def popen(*arguments, real=subprocess.Popen, **options):
    print(real(*arguments, **options).pid, flush=True)
    os._exit(1)
subprocess.Popen = popen
runpy.run_path({str(_child._SUPERVISOR)!r}, run_name="__main__")""")
    monkeypatch.setattr(_child, "_SUPERVISOR", script)
    result = run(["sleep", "60"])
    assert result.outcome.category is VANISHED
    wait_until(lambda: not is_alive(int(result.stdout)))


@pytest.mark.parametrize(
    ("line", "category"), [("exit 0", DONE), ("exit 137", OBSERVED), ("kill -9 $$", OBSERVED)]
)
def test_by_default_a_child_is_marked_at_the_spawn_and_exit_0_is_success(
    run, operation, line, category
):
    argv = ["sh", "-c", f'echo "$A$RECOVERY_EVIDENCE_FD"; echo err >&2; {line}']
    env = {"A": "é\udcff", "RECOVERY_EVIDENCE_FD": "7"}
    result = run(argv, child_marks=False, operation=operation, env=env)
    assert (result.outcome.category, result.stdout, result.stderr) == (
        category,
        b"\xc3\xa9\xff\n",
        b"err\n",
    )
    assert operation.state is (COMPLETED if category is DONE else QUARANTINED)


def test_the_mark_is_in_the_journal_before_the_child_gets_its_reply(run, path):
    show = f"'{sys.executable}' -m recovery_evidence show --journal '{path}' job"
    result = run(shell(f"say effect; {show}"), operation=SqliteJournal(path).operation("job"))
    assert b" marked\n" in result.stdout


def test_a_kill_point_that_is_never_reached_is_an_error(run, child, operation):
    with pytest.raises(process.KillPointNotReachedError, match="never reached point 'b'") as caught:
        run(child("point a", "die", "point b"), kill_at="b", operation=operation)
    assert pickle.loads(pickle.dumps(caught.value)).result.outcome.category is OBSERVED
    assert operation.state is READY


def test_an_announced_kill_of_a_child_that_has_exited_is_not_injected(run, monkeypatch):
    stop = _child.Child.stop

    def late_stop(self):
        wait_until(
            lambda: "pid" not in self.supervisor_said or not is_alive(self.supervisor_said["pid"])
        )
        stop(self)

    monkeypatch.setattr(_child.Child, "stop", late_stop)
    result = run(shell("sleep 0.1; echo 'point p' >&3; exit 3"), kill_at="p")
    assert (result.outcome.category, result.returncode) == (OBSERVED, 3)


def test_a_kill_is_seen_even_if_sigchld_is_ignored(run):
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert run(["sh", "-c", "kill -9 $$"], child_marks=False).returncode == -9
    finally:
        signal.signal(signal.SIGCHLD, previous)


ESCAPE = """
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        {closing}
        open("ready", "w")
        time.sleep(60)
    os._exit(0)
while not os.path.exists("ready"):
    time.sleep(0.01)
say("point p")"""


@pytest.mark.parametrize("kill_at", [None, "p"])
@pytest.mark.parametrize("closing", ["pass", "os.closerange(0, 64)"])
def test_a_grandchild_that_left_the_group_is_stopped(run, closing, kill_at):
    result = run(in_python(ESCAPE.format(closing=closing)), kill_at=kill_at)
    assert not is_alive(int(result.stdout))
    assert decide(result.outcome.evidence) is SAFE


@pytest.mark.parametrize(
    ("script", "child_marks", "on_linux"),
    [
        ("(sleep 60; : >commit) &", False, True),
        ("setsid sleep 60 >/dev/null 2>&1 &", False, True),
        ("say effect; sleep 60 & say done", True, True),
        ("sleep 60 &", False, False),
    ],
)
def test_a_command_whose_job_had_to_be_killed_is_not_completed(
    run, monkeypatch, script, child_marks, on_linux
):
    monkeypatch.setattr(_child, "_IS_LINUX", on_linux)
    operation = MemoryJournal().operation("job")
    result = run(shell(f"{script}\necho $!"), operation=operation, child_marks=child_marks)
    assert (result.returncode, result.outcome.category) == (0, OBSERVED)
    assert (operation.state, operation.evidence.causes[0].name) == (QUARANTINED, "LeftRunning")
    wait_until(lambda: not is_alive(int(result.stdout)))


@pytest.mark.parametrize("script", ["touch commit & wait", "(touch commit &); sleep 0.1"])
def test_a_command_whose_jobs_ended_by_themselves_is_completed(run, tmp_path, script):
    assert run(shell(script), child_marks=False).outcome.category is DONE
    assert (tmp_path / "commit").exists()


def test_outside_linux_nothing_proves_the_descendants_gone(run, monkeypatch):
    monkeypatch.setattr(_child, "_IS_LINUX", False)
    result = run(in_python(ESCAPE.format(closing="pass")))
    try:
        assert is_alive(int(result.stdout))
        assert result.outcome.evidence.cleanup == LEAKY
    finally:
        os.kill(int(result.stdout), signal.SIGKILL)


@pytest.mark.large
def test_run_stops_waiting_for_a_stuck_supervisor_at_the_bound(run, monkeypatch):
    monkeypatch.setattr(_child, "MAX_CLEANUP_SECONDS", 0.2)
    result = run(shell("say 'point p'; kill -STOP $PPID; sleep 60"), timeout=1)
    assert result.outcome.category is VANISHED


@pytest.mark.parametrize("extra", [0, 1])
def test_a_childs_output_is_cut_at_1_mib(run, extra):
    result = run(["head", "-c", str(2**20 + extra), "/dev/zero"], child_marks=False)
    assert (result.stdout, result.truncated) == (bytes(2**20), bool(extra))


def test_a_child_that_floods_its_output_costs_bounded_memory_and_time(run):
    tracemalloc.start()
    try:
        result = run(shell("yes & yes >&2"), timeout=1)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert (len(result.stdout), len(result.stderr), result.outcome.evidence.kind) == (
        2**20,
        2**20,
        TIMEOUT,
    )


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("say efect; : >commit", "expected `effect`"),
        ("say done; say ''", "expected `effect`"),
        ("say 'point \033[2J'", "expected `effect`"),
        (f"say 'point {'x' * 257}'", "expected `effect`"),
        (r"printf '\377\n' >&3; sleep 60", "not UTF-8"),
        ("printf effect >&3", "has no end"),
        ("cat /dev/zero >&3", "longer than 1033 bytes"),
        ("yes effect >&3", "does not read its replies"),
    ],
    ids=range(8),
)
def test_a_line_outside_the_protocol_stops_the_child_and_is_never_safe(
    run, tmp_path, script, problem
):
    outcome = run(shell(script)).outcome
    assert (outcome.category, outcome.evidence.effect) == (OBSERVED, MAYBE)
    assert not outcome.evidence.cleanup.evidence_finalized
    assert problem in outcome.evidence.causes[0].message
    assert not (tmp_path / "commit").exists()


@pytest.mark.parametrize(("count", "category"), [(9_999, DONE), (10_000, OBSERVED)])
def test_a_child_may_pass_10000_points_and_send_the_longest_line(run, count, category):
    longest = "say('point ' + '\\U0001f600' * 256)"
    code = f"for _ in range({count}): say('point p')\n{longest}\nsay('done')"
    result = run(in_python(code))
    assert (result.outcome.category, len(result.points)) == (category, 10_000)


def test_a_child_that_does_not_wait_for_its_reply_is_marked_all_the_same(run):
    result = run(shell("printf 'point p\\neffect\\n' >&3; sleep 60"), kill_at="p")
    assert decide(result.outcome.evidence) is QUARANTINE


def test_a_child_cannot_begin_its_effect_after_the_operation_is_withdrawn(run, operation, tmp_path):
    def withdraw():
        wait_until(lambda: operation.state is RUNNING)
        operation.withdraw()
        (tmp_path / "go").touch()

    threading.Thread(target=withdraw).start()
    with pytest.raises(AttemptSealedError):
        run(
            shell("until [ -e go ]; do sleep 0.01; done; say effect; : >commit"),
            operation=operation,
        )
    assert (operation.state, (tmp_path / "commit").exists()) == (WITHDRAWN, False)


def test_a_child_marks_the_attempt_around_it_and_cannot_start_after_its_end(
    run, operation, tmp_path
):
    with suppress(OSError), operation.attempt(manual):
        assert run(["true"], child_marks=False).outcome.attempt is None
        raise OSError
    assert operation.state is QUARANTINED
    worker = Worker(MemoryJournal().operation("timed out"))
    leftover = worker.context.copy()
    worker.end(TimeoutError())
    with pytest.raises(AttemptSealedError):
        leftover.run(run, ["touch", "commit"], child_marks=False)
    assert not (tmp_path / "commit").exists()


@pytest.mark.parametrize("child_marks", [False, True])
@pytest.mark.parametrize(
    ("argv", "options"), [(["no-such-thing"], {}), (["true"], {"cwd": "no-such-thing"})]
)
def test_a_missing_program_is_a_clear_error_and_no_effect(
    run, operation, argv, options, child_marks
):
    with pytest.raises(FileNotFoundError, match="no-such-thing"):
        run(argv, operation=operation, child_marks=child_marks, **options)
    assert operation.state is READY


@pytest.mark.parametrize(
    ("argv", "options", "error"),
    [
        ("ls -l", {}, TypeError),
        ([], {}, ValueError),
        (["a\0"], {}, ValueError),
        ([1], {}, TypeError),
        *[(["true"], {"timeout": t}, ValueError) for t in (0, float("nan"), float("inf"))],
        (["true"], {"timeout": None}, TypeError),
        (["true"], {"kill_at": 1}, TypeError),
        (["true"], {"kill_at": "a\nb"}, ValueError),
        (["true"], {"child_marks": "no"}, TypeError),
        (["true"], {"cwd": ""}, ValueError),
        (["true"], {"env": {"A=": ""}}, ValueError),
    ],
)
def test_run_refuses_bad_arguments_before_it_starts_an_attempt(
    run, operation, argv, options, error
):
    with pytest.raises(error, match=f"^{next(iter(options), 'argv')}: expected"):
        run(argv, operation=operation, **options)
    assert events(operation) == []


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGINT, QUARANTINED), (signal.SIGKILL, RUNNING)]
)
def test_ctrl_c_or_the_callers_death_leaves_no_child_behind(tmp_path, path, number, state):
    code = """
import signal, sys
from recovery_evidence.adapters import process
from recovery_evidence.recording import SqliteJournal
signal.signal(signal.SIGINT, signal.default_int_handler)
script = "setsid sleep 60 & echo $$ $! >new; mv new pids; sleep 60"
operation = SqliteJournal(sys.argv[1]).operation("a")
process.run(["sh", "-c", script], timeout=60, operation=operation)"""
    options = {"cwd": tmp_path, "start_new_session": True, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code, path], **options) as caller:
        wait_until((tmp_path / "pids").exists)
        os.killpg(caller.pid, number)
    assert caller.returncode == -number
    pids = [int(pid) for pid in Path(tmp_path, "pids").read_text().split()]
    wait_until(lambda: not any(map(is_alive, pids)), seconds=0 if number == signal.SIGINT else 20)
    operation = SqliteJournal(path).operation("a")
    assert operation.state is state
    if state is QUARANTINED:
        assert (operation.evidence.kind, operation.evidence.cleanup) == (
            InterruptionKind.CANCELLED,
            CLEAN,
        )


def test_a_daemon_without_standard_streams_can_run_a_child():
    code = """
import dataclasses
import os
from recovery_evidence.adapters import process
os.closerange(0, 3)
os._exit(process.run(["sh", "-c", "echo a; exit 7"], timeout=30).returncode)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


def test_a_childs_line_may_have_1033_bytes_and_no_more():
    name = "\U0001f600" * 256
    line = f"failed {name}\r\n".encode()
    assert (len(line), list(Reader().feed(line))) == (1033, [("failed", name)])
    with pytest.raises(ProtocolError, match="longer than 1033 bytes"):
        list(Reader().feed(b" " + line))


@pytest.mark.parametrize("child_marks", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_run_refuses_to_mark_or_spawn_under_a_lease(run, tmp_path, gated, child_marks):
    journal = MemoryJournal()
    leased, between, job = map(journal.operation, ["leased", "between", "job"])
    with pytest.raises(ValueError, match="^lease: a child process .* operation 'leased'"):
        with leased.attempt(manual, lease=60), between.attempt(manual):
            run(["touch", "commit"], operation=job if gated else None, child_marks=child_marks)
    assert not (tmp_path / "commit").exists()
    for each in (leased, between, job):
        assert each.state is READY
        assert events(each) in ([], [["started", "interrupted"]])


def test_the_process_adapter_works_when_imported_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "library", "zip", ROOT / "src")
    code = """
import sys
sys.path.insert(0, sys.argv[1])
from recovery_evidence.adapters import process
assert process.__file__.startswith(sys.argv[1])
print(process.run(["touch", "commit"], timeout=30).outcome.category.value)"""
    result = python("-c", code, archive, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("completed\n", "")
    assert (tmp_path / "commit").exists()


@pytest.mark.parametrize("child_marks", [False, True])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "No such file"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import time; time.sleep(60)", "no answer"),
    ],
    ids=["missing", "broken", "stuck"],
)
def test_a_supervisor_that_cannot_start_is_a_clear_error_and_no_effect(
    run, tmp_path, monkeypatch, source, cause, child_marks
):
    script, operation = tmp_path / "supervisor.py", MemoryJournal().operation("job")
    if source is not None:
        script.write_text(source)
    monkeypatch.setattr(_child, "_SUPERVISOR", script)
    if cause == "no answer":
        monkeypatch.setattr(_child, "MAX_SUPERVISOR_START_SECONDS", 0.1)
        monkeypatch.setattr(_child, "_GRACE_SECONDS", 0)
    with pytest.raises(ChildProcessError, match=f"nothing ran: .*{cause}"):
        run(["touch", "commit"], operation=operation, child_marks=child_marks)
    assert (operation.state, (tmp_path / "commit").exists()) == (READY, False)


@pytest.mark.timeout(method="thread")
def test_a_time_limit_that_is_a_frozen_dataclass_reaches_the_caller_unchanged(run, operation):
    @dataclasses.dataclass(frozen=True)
    class TooSlow(Exception):
        seconds: float

    with time_limit(60, TooSlow(60)), pytest.raises(TooSlow):
        run(shell(f"kill -ALRM {os.getpid()}; sleep 60"), operation=operation)
    assert (operation.state, operation.evidence.causes[0].name) == (READY, "TooSlow")
