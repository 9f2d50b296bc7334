"""Asking the outside system about a quarantine, written once for sync and async hooks."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._checks import wrong_type
from . import _context, _threads
from ._core import machine
from ._core.model import OperationState, Step, Stored
from ._recorder import Recorder
from ._snapshot import Found, Snapshot, snapshot_of

Hook = Callable[[Snapshot], Any]


class Reconciled(NamedTuple):
    stored: Stored
    found: Found[Any] | None = None
    """The lookup's answer, if that is what completed the operation."""
    was_overtaken: bool = False
    """The operation changed while the hooks ran, so their answer was dropped."""


def check_hooks(find: object, void: object) -> None:
    for field, hook in (("find", find), ("void", void)):
        if hook is not None and not callable(hook):
            wrong_type(field, hook, "a function")
    if void is not None and find is None:
        raise TypeError("void: expected `find` too, since a void does not undo an earlier commit")


async def reconcile(
    recorder: Recorder,
    name: str,
    find: Hook | None,
    void: Hook | None,
    as_receipt: Callable[[Any], str | None],
    blocking: bool,
) -> Reconciled:
    call = partial(_threads.call, recorder.threads, blocking)
    seen: Stored = await call(partial(_use_what_is_known, recorder, name))
    record = seen.record
    if find is None or record.state is not OperationState.QUARANTINED or record.claim is None:
        return Reconciled(seen)

    # The void comes first: only a lookup made after it can see the last word.
    snapshot, voided = snapshot_of(name, seen), False
    if void is not None and machine.may_void(record):
        voided = await _ask(void, snapshot, blocking)
        if type(voided) is not bool:
            wrong_type("void's answer", voided, "bool")
    found = await _ask(find, snapshot, blocking)
    if found is not None and type(found) is not Found:
        wrong_type("find's answer", found, "Found or None")
    receipt = None if found is None else as_receipt(found.value)

    def take_answer(stored: Stored) -> Step:
        if stored.revision != seen.revision:  # the answer is about an operation that has moved on
            return stored.record, None
        return machine.take_answer(stored.record, found is not None, receipt, voided)

    after, event = await call(partial(recorder.take, name, take_answer, seen))
    return Reconciled(
        after, found if event else None, not event and after.revision != seen.revision
    )


def _use_what_is_known(recorder: Recorder, name: str) -> Stored:
    stored, _ = recorder.take(name, lambda seen: machine.expire(seen.record, seen.age_seconds))
    if stored.record.has_own_receipt:
        stored, _ = recorder.take(name, lambda seen: machine.complete_by_receipt(seen.record))
    return stored


async def _ask(hook: Hook, snapshot: Snapshot, blocking: bool) -> Any:
    answer = _context.call_outside_attempts(hook, snapshot)
    if not blocking and inspect.isawaitable(answer):
        return await _context.await_outside_attempts(answer)
    if inspect.iscoroutine(answer):
        answer.close()  # its type is about to be refused, and nobody will await it
    return answer
