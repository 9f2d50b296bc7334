"""The commands for a journal. None runs any work, and only `init` and `copy` create one."""

import argparse
from collections.abc import Callable

from .. import CleanupFacts, InterruptionKind
from ..recording import (
    Journal,
    JournalError,
    Operation,
    OperationState,
    Snapshot,
    StateConflictError,
    open_journal,
)
from ..recording._internal import (
    DurableJournal,
    Look,
    awaits_release,
    look,
    looks,
    move,
    why_closed,
    withdraw_at,
)
from . import _location, _show
from ._output import EXIT_HELD, EXIT_OK, complain, say, say_json
from ._status import UNRELEASED

Command = Callable[[DurableJournal, argparse.Namespace], int | None]


def with_journal(run: Command, arguments: argparse.Namespace, *, create: bool) -> int:
    try:
        _location.check_flags(arguments)
        with _open(arguments, create=create) as journal:
            return run(journal, arguments) or EXIT_OK
    except StateConflictError as error:
        complain(str(error))
        return EXIT_HELD
    except (JournalError, ValueError, ModuleNotFoundError) as error:
        return complain(str(error))


def _open(
    arguments: argparse.Namespace,
    on_change: Callable[[str, Snapshot], None] | None = None,
    *,
    create: bool = False,
) -> DurableJournal:
    options = _location.options(arguments, arguments.journal)
    return open_journal(arguments.journal, create=create, on_change=on_change, **options)


def _facts(arguments: argparse.Namespace) -> CleanupFacts:
    return CleanupFacts(
        context_closed=arguments.context_closed,
        resources_reclaimed=arguments.resources_reclaimed,
        evidence_finalized=arguments.evidence_finalized,
    )


def _look_up(journal: Journal, name: str) -> tuple[Operation, Look]:
    operation = journal.operation(name)  # checks the name
    seen = look(journal, name)
    if seen.snapshot.changed_at is None:
        # While a restored journal awaits its release, an unknown name reads as quarantined.
        closed = why_closed(journal)
        if closed or seen.snapshot.state is OperationState.READY:
            why = f", and {closed}" if closed else ""
            raise ValueError(f"the journal has no operation {name!r}{why}")
    return operation, seen


def list_operations(journal: Journal, arguments: argparse.Namespace) -> None:
    state = OperationState(arguments.state) if arguments.state else None
    least_seconds = arguments.older_than.total_seconds()
    for each in looks(journal, state, arguments.prefix):
        if each.age_seconds < least_seconds:
            continue
        if arguments.json:
            say_json(_show.as_json(each))
        else:
            _show.summary(each.snapshot)


def show(journal: Journal, arguments: argparse.Namespace) -> None:
    # A worker may store news between our two reads. The revision comes from the first, so that
    # the printed commands are refused if the operator has not seen all that happened.
    operation, seen = _look_up(journal, arguments.name)
    _show.details(seen, operation.history, why_closed(journal), arguments)


def _report(operation: Operation, arguments: argparse.Namespace) -> int:
    """Say how the operation stands after a finding, and what is left to do."""
    _show.summary(snapshot := operation.snapshot())
    if snapshot.state is OperationState.QUARANTINED:
        say("It is still held. This says why:")
        say(f"  {_location.command_line(arguments, 'show', name=snapshot.name)}")
        return EXIT_HELD
    _show.say_what_is_left(snapshot, arguments)
    return EXIT_OK


def recover(journal: Journal, arguments: argparse.Namespace) -> int:
    operation, _ = _look_up(journal, arguments.name)
    operation.recover(
        attempt=arguments.attempt,
        kind=InterruptionKind(arguments.kind),
        cleanup=_facts(arguments),
        note=arguments.note,
        revision=arguments.revision,
    )
    return _report(operation, arguments)


def resolve(journal: Journal, arguments: argparse.Namespace) -> int:
    operation, _ = _look_up(journal, arguments.name)
    given = (
        arguments.context_closed or arguments.resources_reclaimed or arguments.evidence_finalized
    )
    operation.resolve(
        attempt=arguments.attempt,
        committed=arguments.committed,
        note=arguments.note,
        cleanup=_facts(arguments) if given else None,
        receipt=arguments.receipt,
        revision=arguments.revision,
    )
    return _report(operation, arguments)


def correct_receipt(journal: Journal, arguments: argparse.Namespace) -> None:
    operation, _ = _look_up(journal, arguments.name)
    operation.correct_receipt(arguments.text, note=arguments.note, revision=arguments.revision)
    _show.summary(operation.snapshot())


def withdraw(journal: Journal, arguments: argparse.Namespace) -> None:
    withdraw_at(journal, arguments.name, arguments.revision)
    _show.summary(snapshot := journal.operation(arguments.name).snapshot())
    if snapshot.attempt is None:  # on purpose, or a typing mistake
        say("This name had no attempt. Now it can never run.")


def reconcile(journal: Journal, arguments: argparse.Namespace) -> None:
    # Workers go on meanwhile, so only `on_change` can tell which changes are this command's.
    changes: list[Snapshot] = []
    with _open(arguments, lambda _, snapshot: changes.append(snapshot)) as watched:
        for state in _show.HELD:  # quarantines come first, so that none is met twice
            for operation in watched.operations(state):
                operation.reconcile()
                if changes:
                    _show.summary(changes[-1])
                    changes.clear()


def init(journal: Journal, _: argparse.Namespace) -> int:
    """Opening the journal has created it. A deployment must stop if workers could not use it."""
    if closed := why_closed(journal):
        return complain(f"the journal is there, but takes no steps: {closed}")
    if awaits_release(journal):
        say(f"The journal is there, but {UNRELEASED}. Nothing was changed.")
    elif next(journal.operations(), None) is None:
        say("The journal is there, and is empty: every name may run.")
    else:
        say("The journal is there, and has operations. Nothing was changed.")
    return EXIT_OK


def prune(journal: Journal, arguments: argparse.Namespace) -> None:
    count = journal.prune(arguments.older_than, forget=arguments.forget)
    say(f"Completed operations {'forgotten' if arguments.forget else 'pruned'}: {count}")


def copy(journal: Journal, arguments: argparse.Namespace) -> None:
    options = _location.options(arguments, arguments.to, arguments.to_schema)
    if move(journal, arguments.to, **options):
        say(f"Operations copied: {sum(journal.counts().values())}")
    else:
        say("This copy had already finished.")
    say("The source is retired. Point the workers at the new journal.")


def restored(journal: DurableJournal, _: argparse.Namespace) -> None:
    journal.restored()
    say("Unfinished operations are quarantined. Unknown names are refused until `release`.")


def release(journal: DurableJournal, _: argparse.Namespace) -> None:
    journal.release()
    say("Unknown names may run again. Each quarantine stays until it is resolved.")
