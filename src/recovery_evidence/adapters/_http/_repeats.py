"""Whether a request may go, after an earlier one that may have acted."""

from typing import NoReturn

from ...recording import Attempt, AttemptSealedError
from ...recording._for_adapters import refuses_repeats, set_first_cause
from ._ledger import Earlier, Ledger
from ._outgoing import Outgoing
from ._watcher import HttpWatcher, logger


def check_repeat(
    attempt: Attempt,
    ledger: Ledger,
    watcher: HttpWatcher,
    request: Outgoing,
    subject: object,
    *,
    always_refuses: bool,
) -> None:
    """Raise `AttemptSealedError` if the request must not go. `subject` is for `repeatable`.

    Under a plain `attempt()` a repeat goes with a warning, since its body may hold a key that we
    cannot see. `always_refuses` turns that off, and so does each of the other reasons below.
    """
    repeated, stopping = ledger.find_repeated(request), None
    if request.is_write:
        stopping = ledger.find_stopping_doubt(stops=watcher._settings.stop_on_doubt)
    if (earlier := repeated or stopping) is None:
        return
    if watcher._settings.repeatable is not None:
        if watcher._ask("repeatable", subject):
            return
    elif earlier.has_same_key or not request.is_write:
        return
    elif not (
        always_refuses
        or stopping is not None
        or refuses_repeats(attempt)
        or ledger.is_under_watched_clients
        or request.calls_itself_a_retry
    ):
        _warn_once(attempt, ledger, earlier)
        return
    _refuse(attempt, earlier, is_repeat=repeated is not None)


def _refuse(attempt: Attempt, earlier: Earlier, *, is_repeat: bool) -> NoReturn:
    set_first_cause(attempt, earlier.failure)
    if is_repeat:
        why = (
            f"this request repeats {earlier.description}, and may have acted; "
            "if a repeat is harmless, say so with `repeatable`"
        )
    else:
        why = (
            f"`stop_on_doubt` is set and this request follows {earlier.description}, and may have "
            "acted; if this one is harmless all the same, say so with `repeatable`"
        )
    raise AttemptSealedError(f"a watched client sent nothing, as {why}", attempt.id.operation)


def _warn_once(attempt: Attempt, ledger: Ledger, earlier: Earlier) -> None:
    if not ledger.has_warned_of_repeat:
        ledger.has_warned_of_repeat = True
        logger.warning(
            "%r sends a request that repeats %s, so it may act twice. To refuse such repeats, give "
            "the attempt `watched_clients`, or give watch() a `repeatable` that answers False",
            attempt,
            earlier.description,
        )
