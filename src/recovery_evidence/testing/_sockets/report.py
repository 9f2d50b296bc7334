"""What a check says: a `Report` if the code passed, and the text of the failure if it did not."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import final

import attrs

from ..._util import bounds
from ..._util.bounds import MAX_OUTAGE_FAILURES, MAX_SHOWN_LINES
from .case import Case
from .faults import Action
from .laws import Breach, Diagnosis
from .listener import Silence
from .text import counted, first_few, printable

NO_FAULT = "no fault"

_WIDTH = 96
_SHOWN_EFFECTS = 3

_ADVICE = {
    Diagnosis.RESENT: (
        "The request had already taken effect when it seemed to fail, and it was sent again. "
        "Retry only when nothing was sent, as after a refused connection, and otherwise raise. Or "
        "give every try the same idempotency key, if the other side honours one. If your code has "
        "no retry of its own, its client or SDK has one. Over HTTP, `once` refuses the resend."
    ),
    Diagnosis.RESENT_BEFORE_LATE_COMMIT: (
        "The first request was still on its way when the second was sent, so not even a lookup "
        "could have found it. After a timeout or a 504, raise. Send again only with the same "
        "idempotency key, or after the provider has cancelled the first request."
    ),
    Diagnosis.RESENT_AFTER_CONFLICT: (
        "A 409 for an idempotency key means that the first request is still at work. Under a new "
        "key, the provider does the work a second time. Wait and send the same key again, or raise."
    ),
    Diagnosis.RESENT_AFTER_FAILED_LOOKUP: (
        "The answer was lost, and the read that could have told what happened failed too. A failed "
        "lookup does not mean 'not sent'. Let its error out, also from a `find` hook."
    ),
    Diagnosis.STARTED_OVER_AFTER_READ: (
        "A read failed, and the retry also repeated a write that had succeeded. Retry the read by "
        "itself, or put the write in a function of its own under `once`."
    ),
    Diagnosis.OVERLAPPED: (
        "A queue can deliver a job again while it still runs, and both workers found it not yet "
        "done. Claim the job in one atomic step before you send, as `once` does on a SQLite or "
        "PostgreSQL journal. An idempotency key that is made from the job's name works too."
    ),
    Diagnosis.UNMARKED: (
        "The journal did not know that the request had gone out, so it let the next call repeat "
        "it. Send it inside `once`, under a name that is the same in every call. If an attempt "
        "cannot see the request, call `begin_effect()` before it, or give `once` no watcher."
    ),
    Diagnosis.STARTED_OVER: (
        "One step failed, and the retry also repeated a step that had succeeded. Retry each step "
        "by itself, or put each under `once`, which skips a finished step."
    ),
    Diagnosis.REDONE_AFTER_RETURN: (
        "A queue can deliver a finished job again, and nothing remembered that this one was done. "
        "Use an idempotency key that is made from the job's name, or keep a record that outlives "
        "the process, as `once` does on a SQLite or PostgreSQL journal. A MemoryJournal does not."
    ),
    Diagnosis.REDONE_AFTER_ERROR: (
        "The job failed part of the way through, and its next delivery repeated what had taken "
        "effect. Record durably that a request may go out before you send it, and do not send "
        "while that record stands. `once` does so. An idempotency key that is made from the job's "
        "name works too."
    ),
    Diagnosis.REDONE_AFTER_KILL: (
        "The worker died before it had recorded the request, and a killed process runs no "
        "`except` or `finally`. Write the record before the request is sent. `once` does so, but "
        "under `manual` you call `begin_effect()` first. An idempotency key that is made from the "
        "job's name works too."
    ),
    Diagnosis.FAILURE_IGNORED: (
        "Returning says that the work is done, so nobody will try again. Check the status of each "
        "answer, and let errors out. To give up or to put the work aside, raise."
    ),
    Diagnosis.SKIPPED_AS_DONE: (
        "An earlier call left a record that this one took for success, although the request never "
        "took effect. Keep 'started' apart from 'done', and raise when you find only 'started'."
    ),
    Diagnosis.TRIES_RAN_OUT: (
        "Every try failed, and run then returned as if the work were done. When the tries run "
        "out, raise the last error. Look for a loop that ends with nothing after it."
    ),
    Diagnosis.EMPTIED: (
        "The first try read a file or a generator to its end, so the next had nothing to send. A "
        "provider may store that as the real thing. Rewind or reopen the file for each try. If the "
        "empty request only asks how far an upload has got, exempt it with harmless=."
    ),
    Diagnosis.NEVER_GAVE_UP: (
        "A loop with no limit holds its worker for as long as an outage lasts, and what it does "
        "when it gives up cannot be tested. Limit its tries or its time, at least in this test. "
        "A limit that reads datetime.now, as backoff's max_time does, never sees the pauses pass."
    ),
    Diagnosis.UNKNOWN_PATH: (
        "If this is a fallback that does the same work in another way, the work may have been "
        "done twice. Pass commits=, a function that counts the real effects for a case's name. If "
        "the request is safe to repeat, such as a login or a cancellation, exempt it with "
        "harmless=."
    ),
}


@final
@attrs.frozen(kw_only=True)
class Report:
    """What `check_http` and `check_tcp` give when the code has passed.

    Code that gives up at the first fault breaks no law. To test that yours also gets its work
    done, look at `unfinished`. An outage lasts until `run` gives up, so expect those cases there,
    unless `run` is called again.

    Attributes:
        cases: The number of cases that were tried, without the clean runs.
        finished: The number of cases in which some call of `run` returned.
        unfinished: The text of each other case, with the name of the error's type that `run` raised
            last. Reports are compared without it.
    """

    cases: int
    finished: int
    unfinished: Mapping[str, str] = attrs.field(factory=dict, eq=False)


def summarize(cases: Sequence[Case]) -> Report:
    unfinished = {
        replay_text(case): case.endings[-1].text.removeprefix("run raised ")
        for case in cases
        if not case.returns
    }
    return Report(cases=len(cases), finished=len(cases) - len(unfinished), unfinished=unfinished)


def replay_text(case: Case) -> str:
    return NO_FAULT if case.script is None else str(case.script)


def as_option(text: str) -> str:
    return f"only={json.dumps(text)}"  # a Python literal too, since the text is ASCII


def describe_breaches(check: str, breaches: Sequence[Breach], cases: int) -> str:
    """One entry for each distinct way to break a law, the simplest first."""
    ways: dict[tuple[Diagnosis, str], list[Breach]] = {}
    for breach in sorted(breaches, key=_complexity):
        ways.setdefault((breach.diagnosis, breach.effects[0][0]), []).append(breach)
    entries = [_describe_way(number, way) for number, way in enumerate(ways.values(), 1)]
    summary = f"{len(breaches)} of {counted(cases, 'case')} failed, in {counted(len(ways), 'way')}"
    return "\n\n".join([f"{check}: {summary}.", *first_few(entries)])


def describe_halt(check: str, reason: str, case: Case) -> str:
    """For a case after which the check cannot go on."""
    lines = [*_wrap(f"{check}: {reason}"), *_history(case)]
    if case.script is not None:
        lines.append(f"   Replay: {as_option(replay_text(case))}")
    return "\n".join(lines)


def on_silence(case: Case) -> str:
    """For a case whose client went on waiting."""
    if case.silence is Silence.NO_TIMEOUT:
        return (
            "the client has no timeout, so it waits for ever if an answer is lost. Give it one, "
            "and the check will test what your code does when it fires."
        )
    return (
        f"the client outwaited {bounds.MAX_SILENCE_SECONDS:g} seconds of silence, so what your "
        "code does after a timeout went untried. The check cannot hurry a client that waits "
        "outside Python's sockets and asyncio. Give it a shorter timeout in this test."
    )


def _complexity(breach: Breach) -> tuple[int, int]:
    return len(breach.case.endings), len(breach.case.history)


def _describe_way(number: int, way: list[Breach]) -> str:
    simplest, *others = way
    advice = [_ADVICE[simplest.diagnosis]]
    _, commits, expected = simplest.effects[0]
    if simplest.diagnosis is Diagnosis.RESENT:
        advice.append(_advice_on_fault(simplest.case))
    if commits > expected:
        advice.append(simplest.case.hint())
    if commits != expected and simplest.diagnosis is not Diagnosis.UNKNOWN_PATH:
        advice.append(simplest.case.way_to_exempt())
    lines = [f"{number}. " + "\n   ".join(_headlines(simplest)), *_history(simplest.case)]
    lines += _wrap("What to try: " + " ".join(filter(None, advice)), "   ")
    lines.append(f"   Replay: {as_option(replay_text(simplest.case))}")
    if others:
        lines.append("   It fails in the same way with:")
        lines += first_few([f"     {as_option(replay_text(each.case))}" for each in others])
    return "\n".join(lines)


def _advice_on_fault(case: Case) -> str:
    """Some clients resend by themselves after these two faults, and after no other."""
    assert case.script is not None
    if case.script.fault.action is Action.CLOSE:
        return "A close with no answer looks like a stale connection, but proves nothing."
    if case.script.fault.has_retry_after:
        return "Retry-After says when to come back, and not that nothing was done."
    return ""


def _headlines(breach: Breach) -> list[str]:
    if breach.diagnosis is Diagnosis.NEVER_GAVE_UP:
        return [f"run never gave up: it was still trying after {MAX_OUTAGE_FAILURES} failures."]
    if breach.diagnosis is Diagnosis.EMPTIED:
        return [f"Work was lost: {breach.effects[0][0]} was sent again without its content."]
    lines = []
    for effect, number, expected in breach.effects[:_SHOWN_EFFECTS]:
        how_often = f"committed {_times(number)}" if number else "never committed"
        found = f"{printable(effect)} was {how_often}"
        if breach.diagnosis is Diagnosis.UNKNOWN_PATH:
            lines.append(f"{found}, but no run without a fault uses that path.")
        elif number > expected:
            lines.append(f"{found}, but a run without a fault commits it {_times(expected)}.")
        else:
            clean = f"A run without a fault commits it {_times(expected)}"
            lines.append(f"Work was lost: run returned, yet {found}. {clean}.")
    if (left_out := len(breach.effects) - _SHOWN_EFFECTS) > 0:
        lines.append(f"The same goes for {counted(left_out, 'other effect')}.")
    return lines


def _times(number: int) -> str:
    return {1: "once", 2: "twice"}.get(number, f"{number} times")


def _history(case: Case) -> list[str]:
    lines = []
    for line, repeats in groupby(case.history):
        number = len(list(repeats))
        lines.append(line if number == 1 else f"{line}, {_times(number)} in a row")
    if (left_out := len(lines) - MAX_SHOWN_LINES) > 1:
        lines[MAX_SHOWN_LINES // 2 : -MAX_SHOWN_LINES // 2] = [f"... {left_out} more steps ..."]
    return ["   What happened:", *(f"     {line}" for line in lines)]


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent="   ", break_on_hyphens=False
    )
