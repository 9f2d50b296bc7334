"""Hypothesis strategies. They build valid values directly, so nothing is filtered out."""

from typing import TypeVar

import attrs

from .. import (
    AttemptId,
    Cause,
    CleanupFacts,
    InterruptionEvidence,
    InterruptionKind,
    Outcome,
    RetryDisposition,
    TerminalCategory,
    intent_digest,
)
from .._util.bounds import (
    MAX_ATTEMPTS,
    MAX_CAUSES,
    MAX_NAME_CHARS,
    MAX_STACK_FRAMES,
    MAX_TEXT_CHARS,
)
from .._util.checks import check_type
from .._util.extras import needs_extra
from ._states import states_with

with needs_extra("testing"):
    from hypothesis import strategies as st

_T = TypeVar("_T")
_SHORT = 3


def _text(least_chars: int, most_chars: int) -> st.SearchStrategy[str]:
    # Left alone, Hypothesis almost never draws a long text. Repeating a short one is cheap.
    longest = st.text(min_size=1, max_size=_SHORT).map(lambda s: (s * most_chars)[:most_chars])
    return st.text(min_size=least_chars, max_size=most_chars) | longest


def _tuples(items: st.SearchStrategy[_T], most_items: int) -> st.SearchStrategy[tuple[_T, ...]]:
    def pad(drawn: list[_T], full: bool) -> tuple[_T, ...]:
        return tuple((drawn * most_items)[:most_items] if full else drawn)

    return st.builds(pad, st.lists(items, max_size=_SHORT), st.booleans())


def cleanup_facts() -> st.SearchStrategy[CleanupFacts]:
    """Make a Hypothesis strategy for `CleanupFacts`.

    Returns:
        A strategy that draws every combination of the three facts.
    """
    fact = st.booleans()
    return st.builds(
        CleanupFacts, context_closed=fact, resources_reclaimed=fact, evidence_finalized=fact
    )


def attempt_ids() -> st.SearchStrategy[AttemptId]:
    """Make a Hypothesis strategy for `AttemptId`.

    Returns:
        A strategy that draws ids whose names and numbers reach the library's bounds.
    """
    return st.builds(
        AttemptId,
        operation=_text(1, MAX_NAME_CHARS),
        number=st.integers(1, MAX_ATTEMPTS),
        scope=st.none() | _text(0, MAX_NAME_CHARS),
        intent=st.none() | st.binary(max_size=_SHORT).map(intent_digest),
    )


def causes() -> st.SearchStrategy[Cause]:
    """Make a Hypothesis strategy for `Cause`.

    Returns:
        A strategy that draws single causes, whose texts and stacks reach the library's bounds.
    """
    return st.builds(
        Cause,
        name=_text(1, MAX_NAME_CHARS),
        message=st.none() | _text(0, MAX_TEXT_CHARS),
        stack=_tuples(_text(0, MAX_NAME_CHARS), MAX_STACK_FRAMES),
    )


def evidence(*, verdict: RetryDisposition | None = None) -> st.SearchStrategy[InterruptionEvidence]:
    """Make a Hypothesis strategy for `InterruptionEvidence`.

    Args:
        verdict: Draw only evidence with this verdict. By default, both are about equally likely.

    Returns:
        A strategy that draws evidence, with and without an attempt and causes.

    Raises:
        TypeError: `verdict` is no `RetryDisposition`.

    Example:
        >>> from hypothesis import given
        >>> from recovery_evidence import RetryDisposition, explain, testing
        >>> @given(testing.evidence(verdict=RetryDisposition.SAFE_TO_RETRY))
        ... def test_safe_evidence_has_no_reason_against_it(evidence):
        ...     assert not explain(evidence)
    """
    if verdict is not None:
        check_type("verdict", verdict, RetryDisposition)
    verdicts = list(RetryDisposition) if verdict is None else [verdict]
    return st.builds(
        attrs.evolve,
        st.one_of([st.sampled_from(states_with(each)) for each in verdicts]),
        attempt=st.none() | attempt_ids(),
        causes=_tuples(causes(), MAX_CAUSES),
    )


def outcomes() -> st.SearchStrategy[Outcome]:
    """Make a Hypothesis strategy for `Outcome`.

    Returns:
        A strategy that draws outcomes of every category.
    """
    return st.builds(_outcome, st.sampled_from(TerminalCategory), evidence())


def _outcome(category: TerminalCategory, drawn: InterruptionEvidence) -> Outcome:
    if category is TerminalCategory.COMPLETED:
        return Outcome(category=category, attempt=drawn.attempt)
    if category is TerminalCategory.UNRESOLVED_DISAPPEARANCE:
        cleanup = attrs.evolve(drawn.cleanup, evidence_finalized=False)
        drawn = attrs.evolve(drawn, kind=InterruptionKind.UNKNOWN, cleanup=cleanup)
    return Outcome(category=category, attempt=drawn.attempt, evidence=drawn)
