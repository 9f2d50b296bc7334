"""What the caller asks of an attempt, and the checks on it."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from ..._util.bounds import MAX_LEASE_SECONDS, MAX_NAME_CHARS
from ..._util.checks import check_intent, check_text, wrong_type


class Plan(NamedTuple):
    name: str
    intent: str | None
    scope: str | None
    lease_seconds: float | None
    watchers: tuple[Callable[[Any], Any], ...]
    amendable: bool = False


def check_identity(name: str, intent: str | None) -> None:
    check_text("name", name, MAX_NAME_CHARS, 1)
    if intent is not None:
        check_intent(intent)


def check_watchers(watchers: tuple[object, ...]) -> None:
    for watcher in watchers:
        if not callable(watcher):
            wrong_type("watchers", watcher, "a watcher, such as `manual` or `watch(client)`")


def lease_seconds(lease: float | timedelta | None) -> float | None:
    if lease is None:
        return None
    seconds = lease.total_seconds() if isinstance(lease, timedelta) else lease
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)):
        wrong_type("lease", lease, "seconds or a timedelta")
    if not 0 < seconds <= MAX_LEASE_SECONDS:  # NaN fails this too
        raise ValueError(f"lease: expected more than 0 and at most {MAX_LEASE_SECONDS:.0f} seconds")
    return float(seconds)
