"""The course of a check, whatever its protocol.

A first run warms up caches. Two clean runs then show what the code sends and commits when nothing
goes wrong. From those the protocol draws up a script for each case, and each case is held to the
laws in `laws.py`.
"""

import os
import time
import warnings
from typing import Generic, TypeVar

import attrs

from ..._util import bounds
from ..._util.checks import check_type, wrong_type
from ...recording._internal import journal_warnings_hidden, noting_steps, on_event_loop
from . import laws, report
from .case import Case, How
from .faults import Action, Script
from .harness import Harness
from .in_process import Run
from .laws import Breach, Commits, Counts
from .listener import Silence
from .reach import Reach
from .report import Report
from .text import first_few

__tracebackhide__ = True  # pytest then shows the report, and not the source of this file

_C = TypeVar("_C", bound=Case)

# How a client's bytes fall into turns can depend on timing, so a case may miss its target.
_TRIES_TO_FIRE = 3

_USE_THE_NAME = (
    "Each case must be new work, so make the order's id, the operation's name and any idempotency "
    "key from service.name."
)
_LEFT_THREADS = (
    "run left a timer or a thread behind, which would reach the real hosts once the check is over. "
    "Make run wait for its threads, also when it raises."
)


class Protocol(Generic[_C]):
    """What `check_http` and `check_tcp` each supply."""

    check: str  # the name of the public function
    reach: Reach
    # Whether a timeout that the check cannot make fire is a failure. Some clients of other
    # protocols, such as psycopg, wait in C and have no timeout that could be shortened.
    needs_timeouts_tried = False
    # What to try if a clean run commits nothing, or raises.
    why_nothing_commits: str
    why_run_raises: str

    def service(self, address: tuple[str, int], name: str) -> object:
        """The argument of `run`."""
        raise NotImplementedError

    def new_case(self, script: Script | None) -> _C:
        raise NotImplementedError

    def learn(self, first: _C, second: _C) -> list[Script]:
        """Draw up every script from two clean runs. It may halt the second."""
        raise NotImplementedError

    def count(self, case: _C) -> Counts:
        """The protocol's own count of commits, for a caller who passes no `commits`."""
        raise NotImplementedError

    def effect_of(self, script: Script) -> str:
        """The key under which `count` has the commits of the script's target."""
        raise NotImplementedError


class _Halted(Exception):
    """The check cannot go on after this case."""

    def __init__(self, reason: str, case: Case) -> None:
        self.reason, self.case = reason, case


def run_check(
    protocol: Protocol[_C], run: Run, commits: Commits | None, crashes: bool, only: str | None
) -> Report:
    _check_arguments(protocol.check, run, crashes, only)
    with journal_warnings_hidden(), Harness(run, protocol.reach, crashes=crashes) as harness:
        engine = _Engine(protocol, harness, commits, crashes)
        try:
            with noting_steps(engine.note_step):
                engine.try_cases(only)
        except _Halted as error:
            halt: _Halted | None = error
        else:
            halt = None
        finally:
            has_left_threads = harness.end_leftover_threads()

    failures = [f"{protocol.check}: {_LEFT_THREADS}"] * has_left_threads
    if engine.breaches:
        failures.append(
            report.describe_breaches(protocol.check, engine.breaches, len(engine.tried))
        )
    if halt is not None:
        failures.append(report.describe_halt(protocol.check, halt.reason, halt.case))
    silences = {case.silence: case for case in reversed(engine.tried) if case.silence is not None}
    if Silence.OUTWAITED in silences and protocol.needs_timeouts_tried:
        case = silences[Silence.OUTWAITED]
        failures.append(report.describe_halt(protocol.check, report.on_silence(case), case))
    if failures:
        cause = halt.case.endings[-1].error if halt else None
        raise AssertionError("\n\n".join(failures)) from cause
    for case in silences.values():
        warnings.warn(f"{protocol.check}: {report.on_silence(case)}", stacklevel=3)
    return report.summarize(engine.tried)


def _check_arguments(check: str, run: Run, crashes: bool, only: str | None) -> None:
    if not callable(run):
        wrong_type("run", run, "a function")
    check_type("crashes", crashes, bool)
    if only is not None:
        check_type("only", only, str)
    if crashes and not hasattr(os, "fork"):
        raise ValueError("crashes: this platform has no os.fork, so leave crashes=True out")
    if on_event_loop():
        raise TypeError(
            f"{check} cannot be called inside a running event loop. Call it from a plain `def` "
            "test. `run` itself may still be async."
        )


class _Engine(Generic[_C]):
    def __init__(
        self,
        protocol: Protocol[_C],
        harness: Harness,
        commits: Commits | None,
        crashes: bool,
    ) -> None:
        self.tried: list[Case] = []
        self.breaches: list[Breach] = []
        self._protocol = protocol
        self._harness = harness
        self._commits = commits
        self._crashes = crashes
        self._expected: Counts = {}
        self._called: _C | None = None
        self._withstood: dict[Script | None, Case] = {}

    def note_step(self, operation: str, *, is_in_context: bool) -> None:
        """A thread that copies no context may be the test's own, so there the name decides."""
        if self._called is not None and (is_in_context or self._called.name in operation):
            self._called.has_used_journal = True

    def try_cases(self, only: str | None) -> None:
        for script in self._select(self._learn(), only):
            if only is not None or script is None or self._may_show_more(script):
                self._try_case(script)
        if not self.tried:  # an optional target was chosen, and never came
            raise ValueError("only: expected a case whose request or turn comes in every run")

    def _may_show_more(self, script: Script) -> bool:
        """If `run` stops at a fault, or already fails by it, a sequel to it would add nothing."""
        if script.fault.probe is None:
            return True
        probe = self._withstood.get(attrs.evolve(script, fault=script.fault.probe))
        return probe is not None and probe.reaches(script.fault.sequel)

    def _try_case(self, script: Script | None) -> None:
        for _ in range(_TRIES_TO_FIRE):
            case = self._protocol.new_case(script)
            self._call(case)
            if script is None or case.has_fired:
                self._judge(case)
                return
        if script is not None and not script.is_optional:
            raise _Halted(
                f"the fault never fired, because run did not get as far as {script.target}, as "
                f"the clean runs did. Make it send the same in every case. {_USE_THE_NAME}",
                case,
            )

    def _learn(self) -> list[Script]:
        self._call(self._protocol.new_case(None))
        first, first_counts = self._run_clean()
        second, second_counts = self._run_clean()
        scripts = self._protocol.learn(first, second)
        if second.halt_reason is not None:
            raise _Halted(second.halt_reason, second)
        if self._commits is None:
            first_counts, second_counts = self._count(first), self._count(second)
        if not first_counts or not scripts:
            why = self._harness.advice() or f"{self._protocol.why_nothing_commits} {_USE_THE_NAME}"
            raise _Halted(f"run committed nothing, even with no fault. {why}", first)
        if first_counts != second_counts:
            raise _Halted(
                "two runs with no fault did not commit the same, so there is no count to expect. "
                f"{_USE_THE_NAME} If you pass commits=, count only the effects of that name.",
                second,
            )
        self._expected = first_counts
        return scripts

    def _run_clean(self) -> tuple[_C, Counts]:
        """The caller's count is taken at once, before the next run can add to it."""
        case = self._protocol.new_case(None)
        self._call(case)
        if case.endings[-1].how is not How.RETURNED:
            why = self._harness.advice() or f"{self._protocol.why_run_raises} {_USE_THE_NAME}"
            raise _Halted(
                f"{case.endings[-1].text}, even with no fault. Its traceback is above. {why}", case
            )
        return case, {} if self._commits is None else self._count(case)

    def _select(self, scripts: list[Script], only: str | None) -> list[Script | None]:
        by_text: dict[str, Script | None] = {report.NO_FAULT: None} if self._crashes else {}
        for script in scripts:
            if self._crashes or not script.fault.needs_forks:
                by_text[str(script)] = script
        if only is None:
            return list(by_text.values())
        if only not in by_text:
            known = "\n  ".join(first_few([report.as_option(text) for text in by_text]))
            hint = "" if self._crashes else " (some need crashes=True)"
            raise ValueError(
                f"only: expected the text of one of this check's cases{hint}:\n  {known}"
            )
        return [by_text[only]]

    def _judge(self, case: _C) -> None:
        """Hold the case to the laws after its first call, and after each delivery that follows."""
        breach = self._find_breach(case)
        while breach is None and self._is_delivered_again(case):
            requests = case.requests
            where = ", in a new process" if self._crashes else ""
            case.history.append(f"run was called again{where}")
            self._call(case)
            breach = self._find_breach(case)
            if case.endings[-1].how is How.RETURNED and case.requests == requests:
                break  # it knows that the work is done
        if breach is None and case.has_late_write:
            case.deliver_late_write()
            breach = self._find_breach(case)
        self.tried.append(case)
        if breach is not None:
            self.breaches.append(breach)
        else:
            self._withstood[case.script] = case

    def _is_delivered_again(self, case: _C) -> bool:
        """A journal is there to judge the next call, so a missing mark shows only in that call."""
        if len(case.endings) >= bounds.MAX_CALLS_OF_RUN:
            return False
        return case.returns < 2 if self._crashes else case.has_used_journal and not case.returns

    def _find_breach(self, case: _C) -> Breach | None:
        if (breach := laws.bad_retry(case)) is not None:
            return breach
        counts, target = self._count(case), None
        if self._commits is None:
            if unknown := [(key, n, 0) for key, n in counts.items() if key not in self._expected]:
                return Breach(case, laws.Diagnosis.UNKNOWN_PATH, unknown)
            target = None if case.script is None else self._protocol.effect_of(case.script)
        breach = laws.too_many(case, counts, self._expected, target)
        if breach is None and not case.has_late_write:  # that write may yet make up the count
            return laws.too_few(case, counts, self._expected)
        return breach

    def _count(self, case: _C) -> Counts:
        if self._commits is None:
            return self._protocol.count(case)
        return laws.ask_commits(self._commits, case.name)

    def _call(self, case: _C) -> None:
        """Call `run` once, and wait until the server has dealt with all that it sent."""
        service = self._protocol.service(self._harness.address, case.name)
        listener, started_at = self._harness.listener(case.serve), time.monotonic()
        is_overlap = case.script and case.script.fault.action is Action.OVERLAP and not case.endings
        self._called = case
        try:
            endings = self._harness.call(case, service, listener, workers=2 if is_overlap else 1)
        finally:
            has_finished = listener.close()
            if case.callers_error is not None:  # whatever `run` then raised followed from this
                raise case.callers_error
        case.seconds += time.monotonic() - started_at
        case.endings += endings
        if not has_finished:
            seconds = bounds.MAX_PROVIDER_SECONDS
            raise _Halted(f"your fake or a hook did not answer within {seconds:g} seconds.", case)
        if case.halt_reason is not None:
            raise _Halted(case.halt_reason, case)
        places = ["in the first process, ", "in the second, "] if len(endings) > 1 else [""]
        for place, ending in zip(places, endings, strict=True):
            case.history.append(place + ending.text)
            if ending.how is How.STOPPED:
                raise _Halted(f"{ending.text}.", case)
