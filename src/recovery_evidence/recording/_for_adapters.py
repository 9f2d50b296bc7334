"""What our own watchers need of an attempt. It is no part of the public API."""

from .. import TerminalCategory
from ._context import call_outside_attempts as call_outside_attempts
from ._live.attempt import Attempt, owner_of
from ._live.attempt import attempts_around as attempts_around
from ._sending.ledger import ledger_of
from ._sending.libraries.httpx import library_of as library_of
from ._sending.request import Request as Request
from ._sending.request import Response as Response
from ._sending.rules import Hook as Hook
from ._sending.rules import Rules as Rules
from ._sending.rules import set_rules as set_rules
from ._sending.wrapping import require_wrappers as require_wrappers


def has_ended(attempt: Attempt) -> bool:
    """True also in a fork of the process that owns it."""
    owner = owner_of(attempt)
    return owner.has_ended or owner.is_inherited


def note_unmarked_effect(attempt: Attempt) -> None:
    """An effect may have begun with no mark. That forbids a retry, and proves no success."""
    if not has_ended(attempt):
        owner_of(attempt).note_unmarked_effect()


def promise_seen_effects(attempt: Attempt) -> None:
    """The caller promises that every effect of the attempt is a request that we see."""
    attempt.promise_marks()
    ledger_of(attempt).is_promised_every_effect = True


def set_attempt_rules(attempt: Attempt, rules: Rules) -> None:
    ledger = ledger_of(attempt)
    if ledger.rules not in (None, rules):
        raise ValueError("watchers: expected one `http_rules` at most, with all the hooks in it")
    ledger.rules = rules


def refuse_lease(attempt: Attempt, what: str) -> None:
    """For an adapter whose work can outlive its owner, which breaks a lease's promise."""
    for each in owner_of(attempt).chain():
        if each.plan.lease_seconds is not None:
            raise ValueError(
                f"lease: {what} can outlive its owner, so it cannot start under the lease of "
                f"operation {each.plan.name!r}"
            )


def set_category(attempt: Attempt, category: TerminalCategory) -> None:
    """Store what an outside observer made of the attempt, along with its end."""
    owner_of(attempt).note_category(category)
