"""The rules for moving a journal into a new one. Pure: the recorder takes the steps.

A move has five synced steps, and running it again goes on after the last one that was stored:

1. The source is retired, under a random id.
2. The empty target takes that id, with a random part of its own added.
3. The target is filled, in the order of the names.
4. The source is handed over: it takes the target's id. That can happen only once.
5. The target opens, in the mode that the source had.

So at most one target ever opens, and until step 4 a lost target can be replaced by another.
"""

import secrets

from .._errors import JournalError
from .protocol import Mode, Standing

WHY_NOT_AGAIN = "it has already filled a target, and can feed only one; this one cannot be opened"
WHY_INTERFERED = "another process changed it meanwhile; run `copy` again"


def refusal(location: str, problem: str) -> JournalError:
    return JournalError(f"journal {location!r}: {problem}")


def new_source_id(mode: Mode) -> str:
    return f"{mode.name}:{secrets.token_hex(16)}"


def new_target_id(source: Standing) -> str:
    return f"{source.copy_id}:{secrets.token_hex(16)}"


def mode_before_retiring(source: Standing) -> Mode:
    return Mode.LIVE if _parts(source)[0] == Mode.LIVE.name else Mode.RESTORED


def is_handed_over(source: Standing) -> bool:
    return source.mode is Mode.RETIRED and len(_parts(source)) == 3


def has_begun(source: Standing, target: Standing) -> bool:
    """Whether an earlier run took this target for this source."""
    if source.mode is not Mode.RETIRED or target.mode is Mode.RETIRED:
        return False
    return len(_parts(target)) == 3 and _parts(target)[:2] == _parts(source)[:2]


def why_no_source(source: Standing) -> str | None:
    return source.fault if source.mode is Mode.RETIRED else source.why_closed


def why_no_target(source: Standing, target: Standing) -> str | None:
    if is_handed_over(source) and target.copy_id != source.copy_id:
        return "the source has already been moved into another journal, and can feed only one"
    if target.fault or has_begun(source, target):
        return target.fault
    if target not in (Standing(Mode.LIVE, None, None), Standing(Mode.FILLING, None, None)):
        return "it is in use, and `copy` needs a new or empty journal"
    # Two locations can be spellings of one, and only their contents tell.
    return "the target is the source, or both are empty" if target == source else None


def _parts(standing: Standing) -> list[str]:
    return (standing.copy_id or "").split(":")
