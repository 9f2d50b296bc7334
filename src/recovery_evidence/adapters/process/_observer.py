"""Answers a child's lines, and turns what was seen of it into an outcome."""

import signal
from typing import Literal

from ... import (
    AttemptId,
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionKind,
    Outcome,
    classify,
)
from ..._util.bounds import MAX_POINTS
from ...recording import Attempt, AttemptSealedError, JournalError
from ._child import Child, Launch
from ._protocol import Message, ProtocolError, Reader

_KILLED = "SIGKILL"
_LEFT_RUNNING = Cause(
    name="LeftRunning", message="the command exited without waiting for a job, which was killed"
)


class Observer:
    """Runs one child in an attempt, and turns the child's lines into marks and reports."""

    def __init__(self, attempt: Attempt, launch: Launch, kill_at: str | None) -> None:
        self.child = Child(self._on_data)
        self.points: list[str] = []
        self.reached_kill_point = False
        self.refusal: Exception | None = None  # why a mark could not be made
        self._attempt = attempt
        self._launch = launch
        self._kill_at = kill_at
        self._reader = Reader()
        self._marked = False
        self._report: Literal["success", "failure"] | None = None
        self._causes: list[Cause] = []
        self._left_unanswered = False
        self._broke_protocol = False
        self._unrecorded = False  # an effect may have begun without a mark

    def watch(self, timeout_seconds: float) -> None:
        mark = None if self._launch.child_marks else self._attempt.begin_effect()
        self._marked = mark is not None
        try:
            self.child.run(self._launch, timeout_seconds)
        finally:
            self._on_data(b"")
            if self.child.may_have_started and "errno" not in self.child.supervisor_said:
                self._attempt.report(cleanup=self._cleanup())
            elif mark is not None:
                mark.refute()

    def _on_data(self, data: bytes) -> None:
        if not self._broke_protocol:
            try:
                for message in self._reader.feed(data):
                    self._on_message(message)
            except ProtocolError as error:
                self._on_bad_line(error)

    def _on_message(self, message: Message) -> None:
        match message.word:
            case "effect":
                # If the child went on although its last line got no reply, it does not wait for
                # replies. It may then have begun this effect already.
                self._mark(has_begun=self._left_unanswered)
            case "done":
                if not self._marked:
                    self._mark(has_begun=True)
                self._report = self._report or "success"
            case "failed":
                if self._report != "failure":
                    self._causes.append(Cause(name=message.name))
                self._report = "failure"
            case "point":
                if len(self.points) >= MAX_POINTS:
                    raise ProtocolError(f"the child passed more than {MAX_POINTS} points")
                self.points.append(message.name)
                if message.name == self._kill_at and not self.child.stopping:
                    self.reached_kill_point = True  # a kill is injected only if announced first
                    self.child.stop()
        if self.child.stopping:
            self._left_unanswered = True  # no reply means stop
        elif not self.child.reply():
            raise ProtocolError("the child does not read its replies")

    def _on_bad_line(self, error: ProtocolError) -> None:
        # The line may have been a misspelt `effect`, so it counts as a mark.
        self._broke_protocol = True
        self.child.stop()
        self._mark(has_begun=True)
        self._causes.append(Cause(name=type(error).__name__, message=str(error)))

    def _mark(self, *, has_begun: bool) -> None:
        try:
            self._attempt.begin_effect()
            self._marked = True
        except (AttemptSealedError, JournalError) as error:
            self.refusal = self.refusal or error
            self._unrecorded |= has_begun
            self.child.stop()

    def _cleanup(self) -> CleanupFacts:
        seen = self.child.supervisor_said.get("status") is not None
        return CleanupFacts(
            context_closed=seen,
            resources_reclaimed=self.child.supervisor_said.get("reclaimed", False),
            evidence_finalized=seen and not self._broke_protocol and not self._unrecorded,
        )

    def outcome(self, attempt: AttemptId | None) -> Outcome:
        said = self.child.supervisor_said
        status, killed = said.get("status"), said.get("killed")
        observed = None if status is None else _label(status)
        report = self._report
        if self._broke_protocol:
            report = None
        elif report is None and not self._launch.child_marks and status == 0:
            report = "success"
        kind, causes = InterruptionKind.PROCESS_EXIT, self._causes
        if report == "failure":
            kind = InterruptionKind.ERROR
        elif self.child.timed_out and killed and observed == _KILLED:
            kind = InterruptionKind.TIMEOUT
        if observed is not None and status != 0:
            causes = [*causes, Cause(name=observed)]
        elif status == 0 and said.get("left_running"):
            # As after `sh -c "job &"`. The work may be what we killed, so this is no success.
            observed, causes = _LEFT_RUNNING.name, [*causes, _LEFT_RUNNING]
        return classify(
            attempt=attempt,
            report=report,
            observed=observed,
            announced=_KILLED if self.reached_kill_point and killed else None,
            observer_failed=observed is None,
            kind=kind,
            effect=ExternalEffectDisposition.MAY_HAVE_COMMITTED
            if self._marked
            else ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT,
            cleanup=self._cleanup(),
            causes=tuple(causes),
        )


def _label(status: int) -> str:
    if status >= 0:
        return f"exit status {status}" if status else "clean"
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"
