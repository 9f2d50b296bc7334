"""Moving a journal into a new one, which the command `copy` does.

A move has five synced steps, and running it again goes on after the last one that was stored:

1. The source is retired, under a random id.
2. The empty target takes that id, with a random part of its own added.
3. The target is filled, in the order of the names.
4. The source is handed over: it takes the target's id. That can happen only once.
5. The target opens, in the mode that the source had.

So at most one target ever opens, and until step 4 a lost target can be replaced by another.
"""

import secrets
from collections.abc import Callable
from contextlib import closing

from .._errors import JournalError
from .protocol import Mode, Standing
from .recorder import Recorder

_WHY_NOT_AGAIN = "it has already filled a target, and can feed only one; this one cannot be opened"
_WHY_INTERFERED = "another process changed it meanwhile; run `copy` again"


def move(source: Recorder, open_target: Callable[[bool], Recorder]) -> bool:
    """Take the five steps. False if an earlier run took them all.

    `open_target` is told whether it may create the target, which must then be born FILLING.
    """
    ours = source.standing()
    if problem := _why_no_source(ours):
        raise _refusal(source, problem)
    try:
        target = open_target(not _is_handed_over(ours))
    except JournalError as error:
        if _is_handed_over(ours):
            raise _refusal(source, f"{_WHY_NOT_AGAIN} ({error})") from error
        raise
    with closing(target):
        return _take_steps(source, ours, target)


def _take_steps(source: Recorder, ours: Standing, target: Recorder) -> bool:
    theirs = target.standing()
    if problem := _why_no_target(ours, theirs):
        raise _refusal(target, problem)
    if ours.mode is not Mode.RETIRED:
        ours = _change_standing(source, ours, Mode.RETIRED, _new_source_id(ours.mode))
    if not _has_begun(ours, theirs):
        theirs = _change_standing(target, theirs, Mode.FILLING, _new_target_id(ours))
    if theirs.mode is not Mode.FILLING:
        return False
    for page in source.pages(None, theirs.last_name or "", histories=True):
        if not target.fill(theirs.copy_id, page):
            raise _refusal(target, _WHY_INTERFERED)
    if target.counts() != source.counts():
        raise _refusal(target, "it does not match the source; copy to a new one")
    _change_standing(source, ours, Mode.RETIRED, theirs.copy_id)
    _change_standing(target, theirs, _mode_before_retiring(ours), theirs.copy_id)
    return True


def _change_standing(
    journal: Recorder, before: Standing, mode: Mode, copy_id: str | None
) -> Standing:
    if not journal.swap_standing(before, mode, copy_id):
        raise _refusal(journal, _WHY_INTERFERED)
    return before._replace(mode=mode, copy_id=copy_id)


def _refusal(journal: Recorder, problem: str) -> JournalError:
    return JournalError(f"journal {journal.location!r}: {problem}")


def _new_source_id(mode: Mode) -> str:
    return f"{mode.name}:{secrets.token_hex(16)}"


def _new_target_id(source: Standing) -> str:
    return f"{source.copy_id}:{secrets.token_hex(16)}"


def _mode_before_retiring(source: Standing) -> Mode:
    return Mode.LIVE if _parts(source)[0] == Mode.LIVE.name else Mode.RESTORED


def _is_handed_over(source: Standing) -> bool:
    return source.mode is Mode.RETIRED and len(_parts(source)) == 3


def _has_begun(source: Standing, target: Standing) -> bool:
    """Whether an earlier run took this target for this source."""
    if source.mode is not Mode.RETIRED or target.mode is Mode.RETIRED:
        return False
    return len(_parts(target)) == 3 and _parts(target)[:2] == _parts(source)[:2]


def _why_no_source(source: Standing) -> str | None:
    return source.fault if source.mode is Mode.RETIRED else source.why_closed


def _why_no_target(source: Standing, target: Standing) -> str | None:
    if _is_handed_over(source) and target.copy_id != source.copy_id:
        return "the source has already been moved into another journal, and can feed only one"
    if target.fault or _has_begun(source, target):
        return target.fault
    if target not in (Standing(Mode.LIVE, None, None), Standing(Mode.FILLING, None, None)):
        return "it is in use, and `copy` needs a new or empty journal"
    # Two locations can be spellings of one, and only their contents tell.
    return "the target is the source, or both are empty" if target == source else None


def _parts(standing: Standing) -> list[str]:
    return (standing.copy_id or "").split(":")
