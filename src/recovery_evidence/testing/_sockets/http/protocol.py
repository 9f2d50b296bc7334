"""The faults of `check_http`, and what it learns from the clean runs."""

from collections import Counter

import attrs
from typing_extensions import override

from ..engine import Protocol
from ..faults import Action, Fault, Script, Timing
from ..laws import Counts
from ..text import printable
from .effects import Effects, Route
from .server import HttpCase, Options, Target, Write

_FAULTS = (
    Fault("connection refused", Timing.BEFORE, Action.REFUSE),
    Fault("reset before the commit", Timing.BEFORE, Action.RESET),
    *(Fault(f"{s} before the commit", Timing.BEFORE, Action.STATUS, s) for s in (429, 503)),
    Fault("reset after the commit", Timing.AFTER, Action.RESET),
    Fault("broken body after the commit", Timing.AFTER, Action.BREAK_BODY),
    *(Fault(f"{s} after the commit", Timing.AFTER, Action.STATUS, s) for s in (500, 502, 503, 504)),
    Fault("silence after the commit", Timing.AFTER, Action.SILENCE),
    Fault("504 and a late commit", Timing.LATE, Action.STATUS, 504),
    Fault("kill before the commit", Timing.BEFORE, Action.KILL),
    Fault("kill after the commit", Timing.AFTER, Action.KILL),
)


@attrs.frozen
class HttpService:
    """What `run` gets."""

    url: str
    name: str


class HttpProtocol(Protocol[HttpCase]):
    check = "check_http"
    why_nothing_commits = (
        "A request commits if it goes to service.url, is no GET, HEAD or OPTIONS, is not harmless, "
        "and gets a status below 400."
    )
    why_run_raises = "If it needs other answers than it got, let your fake provider give them."

    def __init__(self, options: Options) -> None:
        self._options = options
        self._effects = Effects()
        self._targets: dict[str, Target] = {}

    @override
    def service(self, address: tuple[str, int], name: str) -> HttpService:
        return HttpService("http://{}:{}".format(*address), name)

    @override
    def new_case(self, script: Script | None) -> HttpCase:
        target = None if script is None else self._targets[script.target]
        return HttpCase(script, target, self._options, self._effects)

    @override
    def learn(self, first: HttpCase, second: HttpCase) -> list[Script]:
        self._effects = Effects(
            *([write.route for write in case.writes] for case in (first, second))
        )
        if not self._options.has_own_count:
            self._halt_if_ambiguous(second)
        # A browser or a subprocess connects unseen. It is refused for long enough to have tried.
        is_seen = all(case.connects_seen >= case.requests for case in (first, second))
        refusal_seconds = None if is_seen else 0.5 + 2 * max(first.seconds, second.seconds)

        twins, labels = self._numbered(second), Counter[str]()
        for (effect, occurrence), write in self._numbered(first).items():
            twin = twins.get((effect, occurrence))
            if twin is not None:
                label = printable(str(effect))
                labels[label] += 1
                self._targets[label if labels[label] == 1 else f"{label} #{labels[label]}"] = (
                    Target(
                        effect,
                        occurrence,
                        write.connection,
                        min(write.earlier_requests, twin.earlier_requests),
                        refusal_seconds,
                    )
                )
            elif not second.is_halted:
                second.halt(
                    f"one run with no fault sent {printable(str(effect))} more often than the "
                    "next. Make run send the same writes in every case, or exempt this one with "
                    "harmless=."
                )
        return [Script(label, fault) for label in self._targets for fault in _FAULTS]

    def _numbered(self, case: HttpCase) -> dict[tuple[Route, int], Write]:
        """The writes of a run, by their effect and their number within it."""
        seen, writes = Counter[Route](), {}
        for write in case.writes:
            effect = self._effects.of(write.route)
            seen[effect] += 1
            writes[effect, seen[effect]] = write
        return writes

    def _halt_if_ambiguous(self, case: HttpCase) -> None:
        """With two effects on one path, a duplicate of one could hide the loss of the other."""
        digests: dict[Route, bytes] = {}
        for write in case.writes:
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
        return Counter(str(self._effects.of(w.route)) for w in case.writes if w.has_committed)

    @override
    def effect_of(self, script: Script) -> str:
        return str(self._targets[script.target].effect)
