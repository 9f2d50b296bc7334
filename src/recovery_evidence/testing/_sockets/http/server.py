"""Serves one case of `check_http`: it passes requests on, and strikes with the case's fault."""

import threading
from collections.abc import Callable

import attrs
from typing_extensions import override

from ...._util import bounds
from ..case import Case, How
from ..faults import Action, Fault, Script, Sequel, Timing
from ..listener import Link, Silence
from ..text import printable
from .effects import Effects, Route
from .framing import BadRequest, Conversation
from .messages import Answer, Request, error_answer
from .provider import call_plainly
from .tally import Arrival, CheckOptions, Tally, count_empty_parts, digest_of

_READS = ("GET", "HEAD", "OPTIONS")
_RESET = Fault("", Timing.BEFORE, Action.RESET)
_FAULT_ON_READS = {
    Sequel.READS_RESET: _RESET,
    Sequel.READS_REJECTED: Fault("", Timing.BEFORE, Action.STATUS, status=503),
}
_STAGED = error_answer(503, "this is a staged fault")


@attrs.frozen(kw_only=True)
class Target:
    """The request of a clean run that is to meet a fault."""

    route: Route
    is_write: bool
    occurrence: int  # 1 for the first request on that route
    connection: int  # 1 for the first connection of the call
    earlier_requests: int
    empty_parts: int  # the most that a request on that route has in a clean run
    sees_connects: bool  # a browser or a subprocess connects where the check cannot see it
    clean_seconds: float  # how long a clean run takes


class HttpCase(Case):
    def __init__(
        self,
        script: Script | None,
        target: Target | None,
        options: CheckOptions,
        effects: Effects,
        read_routes: Effects,
    ) -> None:
        super().__init__(script)
        self.tally = Tally(options, effects)
        self.reads: list[Arrival] = []
        self.connects_seen = 0
        self._target = target
        self._options = options
        self._effects = effects
        self._read_routes = read_routes
        self._sequel = None if script is None else script.fault.sequel
        self._lock = threading.Lock()  # writes reach the provider one at a time
        self._connects_lock = threading.Lock()
        self._arrivals_on_route = 0  # on the target's route
        self._late: tuple[Request, Arrival] | None = None
        self._late_answer = _STAGED
        self._has_sent_conflict = self._has_resent = False
        self._reachable: set[Sequel] = set()
        self._outage_call: int | None = None  # how many calls had ended when the outage began
        self._outage_failures = 0
        options.case_names.append(self.name)

    def _known_route(self, arrival: Arrival) -> Route:
        return (self._effects if arrival.is_write else self._read_routes).of(arrival.route)

    def _tell(self, arrival: Arrival, story: str) -> None:
        self.history.append(f"{printable(str(self._known_route(arrival)))}: {story}")

    def _outage_strikes(self) -> bool:
        """An outage ends with the call of `run` that first meets it, or at its bound."""
        if self._outage_call is None:
            self._outage_call = len(self.endings)
        if self._outage_call != len(self.endings):
            return False
        self._outage_failures += 1
        self.has_outlasted_outage = self._outage_failures > bounds.MAX_OUTAGE_FAILURES
        return not self.has_outlasted_outage

    # Refused connections.

    @property
    def _refused_target(self) -> Target | None:
        is_refusal = self.script is not None and self.script.fault.action is Action.REFUSE
        return self._target if is_refusal else None

    @property
    @override
    def connection_gate(self) -> Callable[[], bool]:
        return self._admits_connection

    def _admits_connection(self) -> bool:
        with self._connects_lock:
            self.connects_seen += 1
            target = self._refused_target
            if not target or not target.sees_connects:
                return True
            if not self.has_fired and self.connects_seen != target.connection:
                return True
            if not (self._outage_strikes() if self._sequel else not self.has_fired):
                return True
            self._note_refusal("the connection was refused, so nothing was sent")
            return False

    @override
    def on_call(self) -> None:
        self._refuse_ahead_of_time()

    def _refuse_ahead_of_time(self) -> None:
        """A client that connects unseen is refused for long enough to have tried."""
        target = self._refused_target
        if not target or target.sees_connects or self.has_fired:
            return
        if self.requests >= target.earlier_requests:
            self._note_refusal("connections were refused for a while")
            is_outage = self._sequel is Sequel.OUTAGE and self._outage_strikes()
            seconds = bounds.MAX_RUN_SECONDS if is_outage else 0.5 + 2 * target.clean_seconds
            self.listener.refuse(seconds)

    def _note_refusal(self, what_happened: str) -> None:
        assert self.script is not None
        self.has_fired = True
        self.history.append(f"{self.script.target}: {what_happened}")

    # Requests.

    @override
    def converse(self, link: Link) -> None:
        conversation = Conversation(link)
        try:
            request = conversation.read_request()
        except BadRequest as error:
            self.halt(str(error))
            return
        if request is None:
            return
        with self._lock:
            arrival = Arrival(
                route=Route.of(request.method, request.path, self.name),
                is_write=self._is_write(request),
                connection=link.number,
                earlier_requests=self.requests,
                digest=digest_of(request),
                empty_parts=count_empty_parts(request),
            )
            self.count_request("requests")
            if self.is_halted:
                return
            if self.has_fired:
                self._note_reachable_sequels(arrival)
            fault = self._fault_for(arrival)
            if arrival.is_write:
                fault, answer = self._take_write(request, arrival, fault)
            else:
                self.reads.append(arrival)
            self._refuse_ahead_of_time()
        if not arrival.is_write:
            answer = self._take_read(request, arrival, fault)
        self._respond(conversation, fault, answer)

    def _is_write(self, request: Request) -> bool:
        if request.method in _READS:
            return False
        harmless = self._options.harmless
        return harmless is None or not call_plainly("harmless", harmless, request)

    def _halt_if_from_earlier_case(self, request: Request) -> None:
        """Counted by its path, such a write would look like a duplicate, or hide a loss."""
        text = f"{request.path}?{request.query} ".encode() + request.body
        if self._options.has_own_count or self.name.encode() in text:
            return
        for name in self._options.case_names:
            if name.encode() in text:
                route = Route.of(request.method, request.path, name)
                self.halt(
                    f"{printable(str(self._effects.of(route)))} came with the "
                    "name of an earlier case, so an earlier call of run left work behind. Make run "
                    "wait for its threads and tasks, also when it raises. If it puts work aside in "
                    "a queue, give each case a queue of its own."
                )

    def _note_reachable_sequels(self, arrival: Arrival) -> None:
        if not arrival.is_write:
            self._reachable.update([Sequel.LOOKUP_MISSES, *_FAULT_ON_READS])
            return
        if self._options.idempotency_key is not None:
            self._reachable.add(Sequel.KEY_IN_USE)
        if not self.endings and self.silence is None:
            self._reachable.add(Sequel.OUTAGE)
            self._has_resent |= self._is_on_targets_route(arrival)

    @override
    def reaches(self, sequel: Sequel | None) -> bool:
        if sequel is Sequel.NO_COMMIT:
            has_returned = self.endings[0].how is How.RETURNED
            return has_returned and self.silence is None and not self._has_resent
        return sequel in self._reachable

    def _is_on_targets_route(self, arrival: Arrival) -> bool:
        if self._target is None or self._target.is_write != arrival.is_write:
            return False
        return self._target.route == self._known_route(arrival)

    def _fault_for(self, arrival: Arrival) -> Fault | None:
        if self.has_fired and not arrival.is_write and self._sequel in _FAULT_ON_READS:
            return _FAULT_ON_READS[self._sequel] if self._outage_strikes() else None
        if not self._is_on_targets_route(arrival):
            return None
        assert self.script is not None
        assert self._target is not None
        fault = self.script.fault
        self._arrivals_on_route += 1
        if self._arrivals_on_route < self._target.occurrence:
            return None
        had_fired, self.has_fired = self.has_fired, True
        if self._sequel is Sequel.OUTAGE:
            strikes = self._outage_strikes()
        elif fault.action is Action.REFUSE and had_fired and not self.listener.is_refusing:
            strikes = False  # this is the retry
        else:
            strikes = self._arrivals_on_route == self._target.occurrence
        if not strikes:
            return None
        # A browser may have connected ahead of time, or a thread sooner than in the clean run.
        # Such a request can only be cut off.
        return _RESET if fault.action is Action.REFUSE else fault

    def _take_read(self, request: Request, read: Arrival, fault: Fault | None) -> Answer:
        answer = _STAGED if fault else self._options.provider(request)
        self._tell(read, _describe(fault) if fault else f"the provider answered {answer.status}")
        return answer

    def _take_write(
        self, request: Request, write: Arrival, fault: Fault | None
    ) -> tuple[Fault | None, Answer]:
        self._halt_if_from_earlier_case(request)
        if self._has_lost_its_content(write):
            self.emptied_effect = printable(str(self._known_route(write)))
            self._tell(write, "it came again, but its body or a file in it was empty")
            return None, error_answer(400, "this request has lost its content")
        if self._has_key_in_use(request):
            self._has_sent_conflict = True
            self._tell(write, "the client got a 409, as its key was still in use")
            return None, error_answer(409, "a request with this idempotency key is in progress")
        self.deliver_late_write()
        self.tally.add(request, write)
        if fault is None or fault.timing is Timing.AFTER:
            answer, story = self.tally.deliver(request, write)
            story += f", but then {_describe(fault)}" if fault else f" ({answer.status})"
        elif fault.timing is Timing.LATE:
            self._late = request, write
            answer, story = _STAGED, f"{_describe(fault)}, while the request was still on its way"
        else:
            answer, story = _STAGED, f"{_describe(fault)}, and the provider never got the request"
        self._tell(write, story)
        return fault, answer

    def _has_lost_its_content(self, write: Arrival) -> bool:
        if not self.has_fired or not self._is_on_targets_route(write):
            return False
        assert self._target is not None
        return write.empty_parts > self._target.empty_parts

    def _has_key_in_use(self, request: Request) -> bool:
        if self._sequel is not Sequel.KEY_IN_USE or self._late is None or self._has_sent_conflict:
            return False
        key = self._options.key_of(request)
        return key != "" and key == self._options.key_of(self._late[0])

    def _respond(self, conversation: Conversation, fault: Fault | None, answer: Answer) -> None:
        if fault is None:
            conversation.answer(answer)
        elif fault.action is Action.STATUS:
            headers = _STAGED.headers + ([("Retry-After", "1")] if fault.has_retry_after else [])
            conversation.answer(Answer(fault.status, headers, _STAGED.body))
        elif fault.action is Action.BREAK_BODY:
            conversation.answer_in_part(answer)
        elif fault.action is Action.OVERLAP:
            conversation.answer(self._answer_after_second_delivery())
        elif fault.action is Action.SILENCE:
            if (silence := conversation.link.stay_silent()) is not Silence.HUNG_UP:
                self.note_outwaited(silence)
                conversation.answer(answer)
        elif fault.action is not Action.CLOSE:  # the listener closes each connection in order
            self.cut(conversation.link, fault.action)

    def _answer_after_second_delivery(self) -> Answer:
        """The second worker may rightly wait for a lock that the first holds, so this wait ends."""
        assert self._target is not None
        self.overlap_begun.set()
        self.overlap_ended.wait(1 + 3 * self._target.clean_seconds)
        with self._lock:
            self.deliver_late_write()
        return self._late_answer

    # The late commit.

    @property
    @override
    def has_late_write(self) -> bool:
        return self._late is not None

    @override
    def deliver_late_write(self) -> None:
        if self._late is not None:
            (request, write), self._late = self._late, None
            self._late_answer, story = self.tally.deliver(request, write)
            self._tell(write, f"the late request arrived, and {story}")

    @override
    def hint(self) -> str:
        return self.tally.hint()

    @override
    def way_to_exempt(self) -> str:
        if self._options.has_own_count or len(self._effects) < 2:
            return ""
        return (
            "If this request does no work of its own, as with a login or a mere redirect, exempt "
            "it with harmless=."
        )


def _describe(fault: Fault) -> str:
    with_header = " with Retry-After" if fault.has_retry_after else ""
    return {
        Action.RESET: "the connection was reset",
        Action.CLOSE: "the connection was closed with no answer",
        Action.STATUS: f"the client got a {fault.status}{with_header}",
        Action.BREAK_BODY: "the answer broke off halfway",
        Action.SILENCE: "no answer came",
        Action.KILL: "the worker was killed",
        Action.OVERLAP: "run was called in a second process",
    }[fault.action]
