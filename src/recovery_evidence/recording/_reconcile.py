"""Asking the outside system about an operation, written once for sync and async hooks."""

import inspect
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from .._util.checks import wrong_type
from . import _threads
from ._attempt.exceptions import asks_to_stop
from ._context import Lookup
from ._core import machine
from ._core.model import Hold, OperationState, Receipt, Record, Step, Stored
from ._snapshot import Found, Snapshot, snapshot_of
from ._storage.recorder import Recorder, logger

Hook = Callable[[Snapshot], Any]


class Question(NamedTuple):
    """Who asks about an operation, and how."""

    name: str
    intent: str | None
    """That of the call whose arguments the hooks have. Those of card A know nothing of card B."""
    find: Hook | None
    void: Hook | None
    as_receipt: Callable[[Any], Receipt | None]
    is_for_any_intent: bool = False

    def may_find(self, record: Record) -> bool:
        return self.is_for_any_intent or machine.accepts(record, self.intent)

    def may_void(self, record: Record) -> bool:
        """An attempt without an intent may have charged card A, while these hooks look for card B.

        They would find nothing, and after a void that would free the operation.
        """
        is_same = self.is_for_any_intent or machine.has_intent(record, self.intent)
        return self.void is not None and is_same and machine.may_void(record)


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


async def reconcile(recorder: Recorder, question: Question, blocking: bool) -> Reconciled:
    name, find, void = question.name, question.find, question.void
    call = partial(_threads.call, recorder.threads, blocking)
    seen: Stored = await call(partial(_prepare, recorder, question))
    record = seen.record
    is_held = record.state is OperationState.QUARANTINED and record.claim is not None
    if find is None or not is_held or not question.may_find(record):
        return Reconciled(seen)

    if void is not None and not question.may_void(record):
        logger.warning("void is not asked about operation %r: %s", name, _why_no_void(record))
        void = None
    voided, found = await _void_and_find(void, find, snapshot_of(name, seen), blocking)
    receipt = None if found is None else question.as_receipt(found.value)

    def take_answer(stored: Stored) -> Step:
        if stored.revision != seen.revision:  # the answer is about an operation that has moved on
            return stored.record, None
        return machine.take_answer(
            stored.record, found=found is not None, receipt=receipt, voided=voided
        )

    after, event = await call(partial(recorder.take, name, take_answer, seen))
    return Reconciled(
        after, found if event else None, not event and after.revision != seen.revision
    )


async def find_result(recorder: Recorder, question: Question, blocking: bool) -> Found[Any] | None:
    """Ask for the result of a completed operation whose receipt is of no use. It stores nothing."""
    if question.find is None:
        return None
    seen = await _threads.call(recorder.threads, blocking, partial(recorder.read, question.name))
    if seen.record.state is not OperationState.COMPLETED or not question.may_find(seen.record):
        return None
    return await _find(question.find, snapshot_of(question.name, seen), blocking)


def _prepare(recorder: Recorder, question: Question) -> Stored:
    """Take the steps that need no hook, and give the record that the hooks will be asked about."""
    take = partial(recorder.take, question.name)
    stored, _ = take(lambda seen: machine.expire(seen.record, seen.age_seconds))
    if stored.record.has_own_receipt:
        stored, _ = take(lambda seen: machine.complete_by_receipt(seen.record))

    def announce_void(seen: Stored) -> Step:
        record = seen.record
        return machine.announce_void(record) if question.may_void(record) else (record, None)

    if question.may_void(stored.record) and stored.record.held_by is not Hold.END:
        # Another reconciler may have taken this step just now, and it has to be on disk first.
        stored, _ = take(announce_void, stored, confirm=True)
    return stored


def _why_no_void(record: Record) -> str:
    if record.never_read_reference:
        return "its attempt never read its reference, so no reference was sent"
    if machine.may_void(record):
        return "its attempt was stored without an intent, and may have had other arguments"
    return "an effect may have begun without its attempt's reference"


async def _void_and_find(
    void: Hook | None, find: Hook, snapshot: Snapshot, blocking: bool
) -> tuple[bool, Found[Any] | None]:
    """The void comes first, since only a lookup that is made after it can have the last word."""
    try:
        voided = False if void is None else await _ask(void, snapshot, blocking)
    except Exception as failure:
        # Providers refuse to void what they have already committed, which `find` can show.
        if asks_to_stop(failure) or (found := await _find(find, snapshot, blocking)) is None:
            raise
        name = type(failure).__name__
        logger.info("void raised %s for operation %r, which find then found", name, snapshot.name)
        return False, found
    if type(voided) is not bool:
        wrong_type("void's answer", voided, "bool")
    return voided, await _find(find, snapshot, blocking)


async def _find(find: Hook, snapshot: Snapshot, blocking: bool) -> Found[Any] | None:
    found = await _ask(find, snapshot, blocking)
    if found is not None and type(found) is not Found:
        wrong_type("find's answer", found, "Found or None")
    return found


async def _ask(hook: Hook, snapshot: Snapshot, blocking: bool) -> Any:
    with closing(Lookup()) as lookup:
        answer = lookup.call(hook, snapshot)
        if not blocking and inspect.isawaitable(answer):
            return await lookup.wait_for(answer)
    if inspect.iscoroutine(answer):
        answer.close()  # its type is about to be refused, and nobody will await it
    return answer
