"""The commands that work on a journal. None creates one, and none runs any work."""

import argparse
from collections.abc import Callable
from contextlib import closing
from functools import partial

from .. import CleanupFacts, InterruptionKind
from ..recording import JournalError, Operation, OperationState, SqliteJournal, StateConflictError
from . import _show
from ._output import EXIT_HELD, EXIT_OK, complain, say

_Command = Callable[[SqliteJournal, argparse.Namespace], None]

_EXIT_STATUS = (
    "Exit status: 0 if done, 1 if the operation was in another state and nothing changed, "
    "2 for bad input or a journal that cannot be used."
)


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add(name: str, run: _Command, text: str, *, named: bool = True) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=text, epilog=_EXIT_STATUS)
        parser.add_argument("--journal", required=True, metavar="PATH", help="the journal's file")
        if named:
            parser.add_argument("name", metavar="OPERATION", help="the operation's name")
        parser.set_defaults(run=partial(_with_journal, run))
        return parser

    parser = add("list", _list, "list operations with their states", named=False)
    parser.add_argument("--state", choices=[state.value for state in OperationState])
    parser.add_argument("--json", action="store_true", help="print JSON Lines")

    parser = add("show", _show_one, "say what happened to an operation, and what to do next")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = add("recover", _recover, "close a running attempt whose owner is gone")
    _add_finding(parser, "A fact that you leave out is false.")
    parser.add_argument(
        "--kind",
        required=True,
        choices=[kind.value for kind in InterruptionKind],
        help="how the owner ended; unknown always quarantines",
    )

    parser = add("resolve", _resolve, "end a quarantine after checking the outside system")
    _add_finding(parser, "Give none to keep the recorded facts. Else one left out is false.")
    found = parser.add_mutually_exclusive_group(required=True)
    found.add_argument("--committed", action="store_true", help="the effect happened")
    found.add_argument("--not-committed", action="store_true", help="it did not, and cannot now")
    parser.add_argument("--receipt", help="the outside system's reference, with --committed")

    add("withdraw", _withdraw, "give an operation up for good")
    add("restored", _restored, "say that the journal came back from a snapshot", named=False)
    add("release", _release, "let a restored journal accept unknown names again", named=False)


def _add_finding(parser: argparse.ArgumentParser, about_facts: str) -> None:
    parser.add_argument(
        "--attempt", required=True, type=int, metavar="N", help="the attempt that you looked at"
    )
    parser.add_argument("--note", required=True, help="what you checked; stored as given")
    facts = parser.add_argument_group("cleanup facts that you confirmed", about_facts)
    for flag, meaning in _show.FACT_FLAGS.items():
        facts.add_argument(flag, action="store_true", help=meaning)


def _with_journal(run: _Command, arguments: argparse.Namespace) -> int:
    try:
        with closing(SqliteJournal(arguments.journal, create=False)) as journal:
            run(journal, arguments)
    except StateConflictError as error:
        complain(str(error))
        return EXIT_HELD
    except (JournalError, ValueError) as error:
        return complain(str(error))
    return EXIT_OK


def _facts(arguments: argparse.Namespace) -> CleanupFacts:
    return CleanupFacts(
        context_closed=arguments.context_closed,
        resources_reclaimed=arguments.resources_reclaimed,
        evidence_finalized=arguments.evidence_finalized,
    )


def _known(journal: SqliteJournal, name: str) -> Operation:
    operation = journal.operation(name)
    if operation.state is OperationState.READY and not operation.history:
        raise ValueError(f"the journal has no operation {name!r}")
    return operation


def _list(journal: SqliteJournal, arguments: argparse.Namespace) -> None:
    state = OperationState(arguments.state) if arguments.state else None
    for operation in journal.operations(state):
        _show.summary(operation, arguments.json)


def _show_one(journal: SqliteJournal, arguments: argparse.Namespace) -> None:
    _show.details(_known(journal, arguments.name), arguments.journal, arguments.json)


def _recover(journal: SqliteJournal, arguments: argparse.Namespace) -> None:
    operation = _known(journal, arguments.name)
    operation.recover(
        attempt=arguments.attempt,
        kind=InterruptionKind(arguments.kind),
        cleanup=_facts(arguments),
        note=arguments.note,
    )
    _show.summary(operation, as_json=False)


def _resolve(journal: SqliteJournal, arguments: argparse.Namespace) -> None:
    operation = _known(journal, arguments.name)
    given = (
        arguments.context_closed or arguments.resources_reclaimed or arguments.evidence_finalized
    )
    operation.resolve(
        attempt=arguments.attempt,
        committed=arguments.committed,
        note=arguments.note,
        cleanup=_facts(arguments) if given else None,
        receipt=arguments.receipt,
    )
    _show.summary(operation, as_json=False)


def _withdraw(journal: SqliteJournal, arguments: argparse.Namespace) -> None:
    operation = journal.operation(arguments.name)
    operation.withdraw()
    _show.summary(operation, as_json=False)
    if not operation.history:  # on purpose, or a typing mistake
        say("This name had no attempt. Now it can never run.")


def _restored(journal: SqliteJournal, _: argparse.Namespace) -> None:
    journal.restored()
    say("Unfinished operations are quarantined. Unknown names are refused until `release`.")


def _release(journal: SqliteJournal, _: argparse.Namespace) -> None:
    journal.release()
    say("Unknown names may run again. Each quarantine stays until it is resolved.")
