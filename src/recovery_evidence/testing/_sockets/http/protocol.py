"""The faults of `check_http`, and what it learns from the clean runs."""

from collections import Counter

import attrs
from typing_extensions import override

from ..engine import Protocol
from ..faults import Action, Fault, Script, Sequel, Timing
from ..laws import Counts
from ..reach import Reach
from ..text import printable
from .effects import Effects, Route
from .server import HttpCase, Target
from .tally import Arrival, CheckOptions

_REFUSED = Fault("connection refused", Timing.BEFORE, Action.REFUSE)
_RESET_BEFORE = Fault("reset before the commit", Timing.BEFORE, Action.RESET)
_429_BEFORE = Fault(
    "429 before the commit", Timing.BEFORE, Action.STATUS, status=429, has_retry_after=True
)
_503_BEFORE = Fault("503 before the commit", Timing.BEFORE, Action.STATUS, status=503)
_RESET_AFTER = Fault("reset after the commit", Timing.AFTER, Action.RESET)
_CLOSE = Fault("close after the commit", Timing.AFTER, Action.CLOSE)
_STATUS_AFTER = {
    status: Fault(f"{status} after the commit", Timing.AFTER, Action.STATUS, status=status)
    for status in (500, 502, 503, 504)
}
_SILENCE = Fault("silence after the commit", Timing.AFTER, Action.SILENCE)
_KILL_AFTER = Fault("kill after the commit", Timing.AFTER, Action.KILL)
_503_ON_READ = Fault("503", Timing.BEFORE, Action.STATUS, status=503)


def _outage(of_what: str, probe: Fault) -> Fault:
    name = f"outage of {of_what}"
    return attrs.evolve(probe, name=name, timing=Timing.BEFORE, sequel=Sequel.OUTAGE, probe=probe)


def _without_commit(probe: Fault) -> Fault:
    name = probe.name.replace("after", "before")
    return attrs.evolve(
        probe, name=name, timing=Timing.BEFORE, sequel=Sequel.NO_COMMIT, probe=probe
    )


def _with_late_commit(name: str, probe: Fault, sequel: Sequel) -> Fault:
    name = f"{name} and a late commit"
    return attrs.evolve(probe, name=name, timing=Timing.LATE, sequel=sequel, probe=probe)


def _with_failing_reads(probe: Fault, sequel: Sequel = Sequel.READS_REJECTED) -> Fault:
    how = "resets" if sequel is Sequel.READS_RESET else "503s"
    name = f"{probe.name}, and an outage of {how} on reads"
    return attrs.evolve(probe, name=name, sequel=sequel, probe=probe)


_WRITE_FAULTS = (
    _REFUSED,
    _RESET_BEFORE,
    _429_BEFORE,
    _503_BEFORE,
    _RESET_AFTER,
    _CLOSE,
    Fault("broken body after the commit", Timing.AFTER, Action.BREAK_BODY),
    *_STATUS_AFTER.values(),
    attrs.evolve(
        _STATUS_AFTER[503], name="503 with Retry-After after the commit", has_retry_after=True
    ),
    _SILENCE,
    Fault("504 and a late commit", Timing.LATE, Action.STATUS, status=504),
    Fault("kill before the commit", Timing.BEFORE, Action.KILL),
    _KILL_AFTER,
    Fault("second delivery before the commit", Timing.LATE, Action.OVERLAP),
    *map(_without_commit, (_CLOSE, _SILENCE, *(_STATUS_AFTER[it] for it in (500, 502, 504)))),
    _with_late_commit("reset", _RESET_AFTER, Sequel.LOOKUP_MISSES),
    _with_late_commit("silence", _SILENCE, Sequel.LOOKUP_MISSES),
    _with_late_commit("reset, 409", _RESET_AFTER, Sequel.KEY_IN_USE),
    _outage("refusals", _REFUSED),
    _outage("resets", _RESET_BEFORE),
    _outage("429s", _429_BEFORE),
    _outage("503s", _503_BEFORE),
    _outage("silence", _SILENCE),
    _with_failing_reads(_RESET_AFTER, Sequel.READS_RESET),
    *map(_with_failing_reads, (_RESET_AFTER, _STATUS_AFTER[504], _SILENCE, _KILL_AFTER)),
)


@attrs.frozen
class HttpService:
    """What `run` gets."""

    url: str
    name: str


class HttpProtocol(Protocol[HttpCase]):
    check = "check_http"
    needs_timeouts_tried = True
    why_nothing_commits = (
        "A request commits if it goes to service.url or a name in hosts=, is no GET, HEAD or "
        "OPTIONS, is not harmless, and gets a status below 400."
    )
    why_run_raises = "If it needs other answers than it got, let your fake provider give them."

    def __init__(self, options: CheckOptions, reach: Reach) -> None:
        self.reach = reach
        self._options = options
        self._effects = Effects()
        self._read_routes = Effects()
        self._targets: dict[str, Target] = {}

    @override
    def service(self, address: tuple[str, int], name: str) -> HttpService:
        return HttpService(self.reach.url(address), name)

    @override
    def new_case(self, script: Script | None) -> HttpCase:
        target = None if script is None else self._targets[script.target]
        return HttpCase(script, target, self._options, self._effects, self._read_routes)

    @override
    def learn(self, first: HttpCase, second: HttpCase) -> list[Script]:
        runs = first, second
        self._effects = Effects(*([each.route for each in case.tally.writes] for case in runs))
        self._read_routes = Effects(*([each.route for each in case.reads] for case in runs))
        if second.tally.reused_key_on is not None:
            second.halt(
                f"run sent one idempotency key with two different requests, so the provider "
                f"refused {printable(str(second.tally.reused_key_on))}, even with no fault. Give "
                "each piece of work a key of its own."
            )
        if not self._options.has_own_count:
            self._halt_if_ambiguous(second)
        sees_connects = all(case.connects_seen >= case.requests for case in runs)
        clean_seconds = max(first.seconds, second.seconds)
        first_write = min((each.earlier_requests for each in first.tally.writes), default=0)

        scripts: list[Script] = []
        twins, labels = self._numbered(second), Counter[str]()
        for (route, is_write, occurrence), arrival in self._numbered(first).items():
            twin, label = twins.get((route, is_write, occurrence)), printable(str(route))
            if twin is None:
                if is_write:
                    second.halt(
                        f"one run with no fault sent {label} more often than the next. Make run "
                        "send the same writes in every case, or exempt this one with harmless=."
                    )
                continue
            labels[label] += 1
            label += f" #{labels[label]}" if labels[label] > 1 else ""
            self._targets[label] = Target(
                route=route,
                occurrence=occurrence,
                is_write=is_write,
                connection=arrival.connection,
                earlier_requests=min(arrival.earlier_requests, twin.earlier_requests),
                empty_parts=max(
                    each.empty_parts for key, each in twins.items() if key[:2] == (route, is_write)
                ),
                sees_connects=sees_connects,
                clean_seconds=clean_seconds,
            )
            if is_write:
                scripts += [Script(label, fault) for fault in _WRITE_FAULTS]
            else:
                # A loop that retries refusals alone is right for one write, but not if a read
                # follows it. A read may also be cached from one case to the next.
                is_refused = sees_connects and arrival.earlier_requests > first_write
                for fault in (_503_ON_READ, _REFUSED) if is_refused else (_503_ON_READ,):
                    scripts.append(Script(label, fault, is_optional=True, is_on_read=True))
        return scripts

    def _numbered(self, case: HttpCase) -> dict[tuple[Route, bool, int], Arrival]:
        """A run's requests, by their known route, whether they write, and their number."""
        seen, numbered = Counter[tuple[Route, bool]](), {}
        for each in [*case.tally.writes, *case.reads]:
            route = (self._effects if each.is_write else self._read_routes).of(each.route)
            seen[route, each.is_write] += 1
            numbered[route, each.is_write, seen[route, each.is_write]] = each
        return numbered

    def _halt_if_ambiguous(self, case: HttpCase) -> None:
        """With two effects on one path, a duplicate of one could hide the loss of the other."""
        digests: dict[Route, bytes] = {}
        for write in case.tally.writes:
            effect = self._effects.of(write.route)
            if write.has_committed and digests.setdefault(effect, write.digest) != write.digest:
                case.halt(
                    f"run sends different writes to {printable(str(effect))}, so paths cannot tell "
                    "its effects apart. Pass commits=, a function that takes a case's name and "
                    "gives a mapping from each effect to the number of times that your fake "
                    "committed it. Or exempt the requests that are safe to repeat with harmless=."
                )

    @override
    def count(self, case: HttpCase) -> Counts:
        committed = (write for write in case.tally.writes if write.has_committed)
        return Counter(str(self._effects.of(write.route)) for write in committed)

    @override
    def effect_of(self, script: Script) -> str:
        return str(self._targets[script.target].route)
