"""Compares the caller's wrapper or port of the rule with the rule itself."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle, product

import attrs

from .. import AttemptId, Cause, InterruptionEvidence, RetryDisposition, decide, intent_digest, wire
from .._util.bounds import MAX_ATTEMPTS, MAX_CAUSES
from .._util.checks import check_type, wrong_type
from ._states import all_states

_Question = tuple[InterruptionEvidence, AttemptId | None]  # evidence, and the expected attempt

_FIRST = AttemptId(operation="charge-17", number=1)
_FULL = AttemptId(operation="charge-17", number=2, scope="session-4", intent=intent_digest(b"a"))
_ATTEMPTS = (
    None,
    _FIRST,
    _FULL,
    attrs.evolve(_FULL, operation="charge-18"),
    attrs.evolve(_FULL, number=1),
    attrs.evolve(_FULL, number=MAX_ATTEMPTS),
    attrs.evolve(_FULL, scope=None),
    attrs.evolve(_FULL, intent=None),
    attrs.evolve(_FULL, scope="session-5"),
    attrs.evolve(_FULL, intent=intent_digest(b"b")),
)

# A policy may wrongly trust an error's name. The names that suggest nothing was sent come first.
_ERROR_NAMES = (
    *("ConnectionRefusedError", "ConnectError", "ConnectTimeout", "NewConnectionError"),
    *("ClientConnectorError", "EndpointConnectionError", "ConnectTimeoutError", "PoolTimeout"),
    *("gaierror", "NameResolutionError", "SSLError", "ProxyError", "APIConnectionError"),
    *("ConnectionError", "ConnectionResetError", "BrokenPipeError", "OSError", "TimeoutError"),
    *("ReadTimeout", "OperationalError", "CancelledError", "SIGKILL"),
)
_REFUSED = Cause(
    name="ConnectError", message="[Errno 111] Connection refused", stack=("pay.py:12 in connect",)
)
_CAUSES = (
    *((Cause(name=name),) for name in _ERROR_NAMES),
    (_REFUSED,),
    (Cause(name="ValueError"), _REFUSED),
    (_REFUSED,) * MAX_CAUSES,
)


def check_decision(
    function: Callable[..., RetryDisposition], *, allow_stricter: bool = False
) -> None:
    """Test that a wrapper or port of the rule gives the rule's verdict in every state.

    Args:
        function: Takes evidence, and gives a `RetryDisposition`. The evidence's attempt and causes
            vary too, and so does the argument `expected` if the function takes it.
        allow_stricter: Let the function quarantine what the rule calls safe.

    Raises:
        AssertionError: The function gave another answer, or raised. A wrong "safe" is reported
            first, with the call that replays it.
        TypeError: An argument has the wrong type.

    Example:
        >>> from recovery_evidence import RetryDisposition, testing
        >>> def never_retry(evidence):
        ...     return RetryDisposition.QUARANTINE_REQUIRED
        >>> testing.check_decision(never_retry, allow_stricter=True)
    """
    if not callable(function):
        wrong_type("function", function, "a function")
    check_type("allow_stricter", allow_stricter, bool)
    questions = list(_questions(function))
    for verdict in (RetryDisposition.QUARANTINE_REQUIRED, RetryDisposition.SAFE_TO_RETRY):
        for evidence, expected in questions:
            if decide(evidence, expected=expected) is verdict:
                _ask(function, evidence, expected, verdict, allow_stricter)


def _ask(
    function: Callable[..., object],
    evidence: InterruptionEvidence,
    expected: AttemptId | None,
    verdict: RetryDisposition,
    allow_stricter: bool,
) -> None:
    def failure(got: object) -> AssertionError:
        option = "" if expected is None else f", expected={expected!r}"
        replay = f"function(wire.loads({wire.dumps(evidence)!r}){option})"
        return AssertionError(f"expected {verdict}, got {got!r}\nReplay: {replay}")

    try:
        answer = function(evidence) if expected is None else function(evidence, expected=expected)
    except Exception as error:
        raise failure(error) from error
    is_stricter = answer is RetryDisposition.QUARANTINE_REQUIRED
    if answer is not verdict and not (allow_stricter and is_stricter):
        raise failure(answer)


def _questions(function: Callable[..., object]) -> Iterator[_Question]:
    named, caused = _varied_states()
    takes_expected = _accepts(function, named[0], expected=_FULL)
    if takes_expected and not _accepts(function, named[0]):  # so it requires `expected`
        yield from ((evidence, evidence.attempt or _FULL) for evidence in caused)
    else:
        yield from ((evidence, None) for evidence in named + caused)
    if takes_expected:
        yield from ((evidence, _FULL) for evidence in named)
        yield from ((evidence, _FIRST) for evidence in named if evidence.attempt in (_FIRST, _FULL))


@cache
def _varied_states() -> tuple[list[InterruptionEvidence], list[InterruptionEvidence]]:
    """Each state with each attempt, and each state with each list of causes."""
    states = all_states()
    named = [attrs.evolve(state, attempt=attempt) for attempt, state in product(_ATTEMPTS, states)]
    # A port may be slow to call, so the attempts take turns here instead of multiplying the cases.
    attempts = cycle(_ATTEMPTS[:3])
    caused = [
        attrs.evolve(state, attempt=next(attempts), causes=causes)
        for causes, state in product(_CAUSES, states)
    ]
    return named, caused


def _accepts(function: Callable[..., object], evidence: object, **options: object) -> bool:
    """Whether the function takes these arguments.

    Its signature usually tells. But one with `**kwargs` may pass them on to a function that refuses
    them, so it is called to find out.
    """
    try:
        signature = inspect.signature(function)
        signature.bind(evidence, **options)
    except TypeError:
        return False
    except ValueError:  # a compiled function may have no signature
        return not options
    if options.keys() <= signature.parameters.keys():
        return True
    try:
        function(evidence, **options)
    except Exception as error:
        return not isinstance(error, TypeError)
    return True
