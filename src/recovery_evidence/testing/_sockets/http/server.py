"""Serves one case of `check_http`: it passes requests to the fake, strikes, and counts."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs
from typing_extensions import override

from .... import _bounds
from ..case import Case
from ..faults import Action, Fault, Script, Timing
from ..listener import Link
from ..text import printable
from .effects import Effects, Route
from .framing import BadRequest, Exchange
from .messages import Answer, Request, error_answer
from .provider import Provider, call_plainly

_READS = ("GET", "HEAD", "OPTIONS")
_IDEMPOTENT_WRITES = ("PUT", "DELETE")
_SEND_IT_ELSEWHERE = (307, 308)
_RESET_IN_PLACE_OF_REFUSAL = Fault("", Timing.BEFORE, Action.RESET)


@attrs.frozen
class Options:
    """What all the cases of one check share."""

    provider: Provider
    harmless: Callable[[Any], object] | None
    idempotency_key: str | None
    has_own_count: bool
    # For each key that the provider has seen: the answer to each request, by its digest.
    answers_by_key: dict[str, dict[bytes, Answer]] = attrs.Factory(dict)
    case_names: list[str] = attrs.Factory(list)


@attrs.frozen
class Target:
    """The write of a clean run that is to meet a fault."""

    effect: Route
    occurrence: int  # 1 for the first write of that effect
    connection: int  # 1 for the first connection of the call
    earlier_requests: int
    # How long to refuse connections, if the client makes them where the check cannot see.
    refusal_seconds: float | None


@attrs.define
class Write:
    """What is kept of a write. Digests stand for whatever may be large or secret."""

    route: Route
    digest: bytes  # of the method, the whole URL and the body
    keys: dict[str, bytes]  # the headers that look like idempotency keys
    connection: int
    earlier_requests: int
    has_committed: bool = False


class HttpCase(Case):
    def __init__(
        self, script: Script | None, target: Target | None, options: Options, effects: Effects
    ) -> None:
        super().__init__(script)
        self.writes: list[Write] = []
        self.connects_seen = 0
        self._target = target
        self._options = options
        self._effects = effects
        self._lock = threading.Lock()  # writes reach the provider one at a time
        self._connects_lock = threading.Lock()
        self._arrivals: Counter[Route] = Counter()
        self._commits: Counter[Route] = Counter()
        self._committed_digests: set[bytes] = set()
        self._late: tuple[Request, Write] | None = None
        options.case_names.append(self.name)

    def _label(self, route: Route) -> str:
        return printable(str(self._effects.of(route)))

    # Refused connections.

    @property
    def _pending_refusal(self) -> Target | None:
        is_refusal = self.script is not None and self.script.fault.action is Action.REFUSE
        return self._target if is_refusal and not self.has_fired else None

    @property
    @override
    def connection_gate(self) -> Callable[[], bool]:
        return self._admits_connection

    def _admits_connection(self) -> bool:
        with self._connects_lock:
            self.connects_seen += 1
            target = self._pending_refusal
            if not target or target.refusal_seconds or self.connects_seen != target.connection:
                return True
            self._note_refusal("the connection was refused, so nothing was sent")
            return False

    @override
    def on_call(self) -> None:
        self._refuse_ahead_of_time()

    def _refuse_ahead_of_time(self) -> None:
        target = self._pending_refusal
        if target and target.refusal_seconds and self.requests >= target.earlier_requests:
            self._note_refusal("connections were refused for a while")
            self.listener.refuse(target.refusal_seconds)

    def _note_refusal(self, what_happened: str) -> None:
        assert self.script is not None
        self.has_fired = True
        self.history.append(f"{self.script.target}: {what_happened}")

    # Requests.

    @override
    def converse(self, link: Link) -> None:
        exchange = Exchange(link)
        try:
            request = exchange.read_request()
        except BadRequest as error:
            self.halt(str(error))
            return
        if request is None:
            return
        route = Route.of(request.method, request.path, self.name)
        with self._lock:
            earlier_requests = self.requests
            self.count_request("requests")
            if self.is_halted:
                return
            if is_write := self._is_write(request):
                self._halt_if_from_earlier_case(request)
                keys = _keys(request, self._options.idempotency_key)
                write = Write(route, _digest(request), keys, link.number, earlier_requests)
                fault, answer = self._take_write(request, write)
            self._refuse_ahead_of_time()
        if not is_write:
            fault, answer = None, self._options.provider(request)
            self.history.append(f"{self._label(route)}: the provider answered {answer.status}")
        self._respond(exchange, fault, answer)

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
                self.halt(
                    f"{self._label(Route.of(request.method, request.path, name))} came with the "
                    "name of an earlier case, so an earlier call of run left work behind. Make run "
                    "wait for its threads and tasks, also when it raises. If it puts work aside in "
                    "a queue, give each case a queue of its own."
                )

    def _take_write(self, request: Request, write: Write) -> tuple[Fault | None, Answer]:
        self.deliver_late_write()
        self.writes.append(write)
        fault = self._fault_for(write)
        if fault is None or fault.timing is Timing.AFTER:
            answer, story = self._deliver(request, write)
            story += f", but then {_describe(fault)}" if fault else f" ({answer.status})"
        else:
            answer = error_answer(503, "this is a staged fault")
            if fault.timing is Timing.LATE:
                self._late = request, write
                story = f"{_describe(fault)}, while the request was still on its way"
            else:
                story = f"{_describe(fault)}, and the provider never got the request"
        self.history.append(f"{self._label(write.route)}: {story}")
        return fault, answer

    def _fault_for(self, write: Write) -> Fault | None:
        effect = self._effects.of(write.route)
        self._arrivals[effect] += 1
        target = self._target
        if not target or (effect, self._arrivals[effect]) != (target.effect, target.occurrence):
            return None
        assert self.script is not None
        had_fired, self.has_fired = self.has_fired, True
        if self.script.fault.action is not Action.REFUSE:
            return self.script.fault
        # A browser may have connected ahead of time, or a thread sooner than in the clean run.
        # Such a write can only be cut off.
        is_retry = had_fired and not (target.refusal_seconds and self.listener.is_refusing)
        return None if is_retry else _RESET_IN_PLACE_OF_REFUSAL

    def _deliver(self, request: Request, write: Write) -> tuple[Answer, str]:
        """Give the write to the provider. Gives the answer, and what became of it in words."""
        header = self._options.idempotency_key
        key = request.headers.get(header) if header else None
        if not key:
            answer = self._options.provider(request)
        else:
            digest = _digest(attrs.evolve(request, query=""))
            known = self._options.answers_by_key.setdefault(key, {})
            if digest in known:
                return known[digest], "the provider knew its key, and repeated its answer"
            # A client that follows a redirect rightly takes its key along to the new path.
            if any(each.status not in _SEND_IT_ELSEWHERE for each in known.values()):
                answer = error_answer(422, "this idempotency key came with another request before")
                return answer, "the provider refused it, as its key had come with another request"
            answer = known[digest] = self._options.provider(request)
        return answer, self._count(write, answer)

    def _count(self, write: Write, answer: Answer) -> str:
        if answer.status >= 400:
            return "the provider refused it"
        if write.route.method in _IDEMPOTENT_WRITES and write.digest in self._committed_digests:
            return "the provider got the very same request again, which changes nothing"
        write.has_committed = True
        self._committed_digests.add(write.digest)
        if self._options.has_own_count:
            return "the provider accepted it"
        effect = self._effects.of(write.route)
        self._commits[effect] += 1
        return "the provider committed it" + (" again" if self._commits[effect] > 1 else "")

    def _respond(self, exchange: Exchange, fault: Fault | None, answer: Answer) -> None:
        if fault is None:
            exchange.answer(answer)
        elif fault.action is Action.STATUS:
            exchange.answer(error_answer(fault.status, "this is a staged fault"))
        elif fault.action is Action.BREAK_BODY:
            exchange.answer_in_part(answer)
        elif fault.action is not Action.SILENCE:
            self.cut(exchange.link, fault.action)
        elif not exchange.link.wait_for_hang_up(_bounds.MAX_SILENCE_SECONDS):
            self.note_outwaited()
            exchange.answer(answer)

    # The late commit.

    @property
    @override
    def has_late_write(self) -> bool:
        return self._late is not None

    @override
    def deliver_late_write(self) -> None:
        if self._late is not None:
            (request, write), self._late = self._late, None
            _, story = self._deliver(request, write)
            self.history.append(
                f"{self._label(write.route)}: the late request arrived, and {story}"
            )

    @override
    def hint(self) -> str:
        latest: dict[Route, Write] = {}
        for write in self.writes:
            effect = self._effects.of(write.route)
            if write.has_committed:
                if effect in latest and (hint := self._compare(latest[effect], write)):
                    return hint
                latest[effect] = write
        return ""

    @override
    def way_to_exempt(self) -> str:
        if self._options.has_own_count or len(self._effects) < 2:
            return ""
        return (
            "If this request does no work of its own, as with a login or a mere redirect, exempt "
            "it with harmless=."
        )

    def _compare(self, earlier: Write, later: Write) -> str:
        for header in sorted(earlier.keys.keys() & later.keys.keys()):
            name = printable(header)
            if earlier.keys[header] != later.keys[header]:
                return f"Here, the {name} header changed from one try to the next."
            if header.lower() != (self._options.idempotency_key or "").lower():
                return (
                    f"Here, both tries had the same {name} header. If the real provider honours "
                    f'it, pass idempotency_key="{name}".'
                )
        if earlier.route != later.route:
            return "Here, an id in the path changed from one try to the next."
        return ""


def _describe(fault: Fault) -> str:
    return {
        Action.RESET: "the connection was reset",
        Action.STATUS: f"the client got a {fault.status}",
        Action.BREAK_BODY: "the answer broke off halfway",
        Action.SILENCE: "no answer came",
        Action.KILL: "the worker was killed",
    }[fault.action]


def _digest(request: Request) -> bytes:
    head = f"{request.method} {request.path}?{request.query}\n"
    return hashlib.sha256(head.encode() + request.body).digest()


def _keys(request: Request, honoured: str | None) -> dict[str, bytes]:
    return {
        name: hashlib.sha256(value.encode()).digest()
        for name, value in request.headers.raw
        if "idempoten" in name.lower() or name.lower() == (honoured or "").lower()
    }
