"""The command line's grammar."""

import argparse
import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from typing import NoReturn

from typing_extensions import override

from .. import InterruptionKind
from ..recording import OperationState
from . import _decide, _location, _operator, _status
from ._output import SECONDS_IN, masked, printable
from ._show import FACT_FLAGS

_EXIT_STATUS = "Exit status: {}, 2 for bad input or a journal that cannot be used."
_IF_DONE = "0 if done"
_IF_UNCHANGED = "0 if done, 1 if the operation was in another state and nothing changed"
_IF_HELD = "0 if settled, 1 if the operation is still held or was in another state"

_Add = Callable[..., argparse.ArgumentParser]


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        super().error(printable(masked(message)))


def make_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="recovery-evidence",
        description="Decide from evidence whether interrupted work may run again.",
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('recovery-evidence')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _decide.add_command(commands)

    def add(
        name: str,
        run: _operator.Command,
        text: str,
        statuses: str = _IF_DONE,
        *,
        create: bool = False,
    ) -> argparse.ArgumentParser:
        epilog = _EXIT_STATUS.format(statuses)
        command = commands.add_parser(name, help=text, description=text, epilog=epilog)
        _location.add_arguments(command)
        command.set_defaults(run=partial(_operator.with_journal, run, create=create))
        return command

    _add_reading(add)
    _add_ways_out(add)
    _add_upkeep(add)
    return parser


def _add_reading(add: _Add) -> None:
    text = "count operations, and name the oldest held one and the oldest unfinished one"
    statuses = "0 if all is well, 1 if work is quarantined or overdue, or the journal refuses work"
    parser = add("status", _status.run, text, statuses)
    text = "exit 1 if an operation has been ready, or running without a lease, for longer than this"
    _add_age(parser, "--unfinished-for", text)
    text = "print one JSON object; its `closed` is null, or says why the journal refuses work"
    parser.add_argument("--json", action="store_true", help=text)

    parser = add("list", _operator.list_operations, "list operations with their states")
    parser.add_argument("--state", choices=[state.value for state in OperationState])
    parser.add_argument("--prefix", default="", help="only names that start with this")
    text = "only those whose last step is older than this"
    _add_age(parser, "--older-than", text, default=timedelta(0))
    parser.add_argument("--json", action="store_true", help="print JSON Lines")

    parser = add("show", _operator.show, "say what happened to an operation, and what to do next")
    parser.add_argument("name", metavar="OPERATION", help="the operation's name")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_ways_out(add: _Add) -> None:
    text = "close a running attempt whose owner is gone"
    parser = add("recover", _operator.recover, text, _IF_HELD)
    _add_finding(parser, "A fact that you leave out is false.")
    parser.add_argument(
        "--kind",
        required=True,
        choices=[kind.value for kind in InterruptionKind],
        help="how the owner ended; unknown always quarantines",
    )

    text = "end a quarantine after checking the outside system"
    parser = add("resolve", _operator.resolve, text, _IF_HELD)
    _add_finding(parser, "Give none to keep the recorded facts. Else one left out is false.")
    found = parser.add_mutually_exclusive_group(required=True)
    found.add_argument("--committed", action="store_true", help="the effect happened")
    found.add_argument("--not-committed", action="store_true", help="it did not, and cannot now")
    text = "with --committed: the outside system's reference, or a `once` function's stored result"
    parser.add_argument("--receipt", help=text)

    text = "set or correct the receipt of a completed operation"
    parser = add("receipt", _operator.correct_receipt, text, _IF_UNCHANGED)
    _add_target(parser)
    text = "the new receipt; for a `once` function, its result: JSON, unless it returns str"
    parser.add_argument("text", metavar="TEXT", help=text)
    _add_note(parser)

    _add_target(add("withdraw", _operator.withdraw, "give an operation up for good", _IF_UNCHANGED))
    text = "end expired leases, and complete quarantines that have their own receipt"
    add("reconcile", _operator.reconcile, text)


def _add_upkeep(add: _Add) -> None:
    text = "create the journal if there is none, and leave an existing one as it is"
    add("init", _operator.init, text, "0 if the journal is there and takes steps", create=True)

    parser = add("prune", _operator.prune, "drop the history and receipt of completed operations")
    text = "only those that completed longer ago than this"
    _add_age(parser, "--older-than", text, required=True)
    parser.add_argument(
        "--forget", action="store_true", help="drop their names too: your promise that none returns"
    )

    parser = add("copy", _operator.copy, "retire the journal, and move it whole into a new one")
    parser.add_argument("--to", required=True, metavar="LOCATION", help="a new path, or a URL")
    parser.add_argument("--to-schema", metavar="NAME", help="its schema, if not that of --schema")

    add("restored", _operator.restored, "say that the journal came back from a backup or a replica")
    add("release", _operator.release, "let a restored journal accept unknown names again")


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="OPERATION", help="the operation's name")
    parser.add_argument("--revision", help="from `show`; any change since then stops the command")


def _add_finding(parser: argparse.ArgumentParser, about_facts: str) -> None:
    _add_target(parser)
    parser.add_argument(
        "--attempt", required=True, type=int, metavar="N", help="the attempt that you looked at"
    )
    _add_note(parser)
    facts = parser.add_argument_group("cleanup facts that you confirmed", about_facts)
    for flag, meaning in FACT_FLAGS.items():
        facts.add_argument(flag, action="store_true", help=meaning)


def _add_note(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--note", required=True, help="what you checked; stored as given")


def _add_age(
    parser: argparse.ArgumentParser,
    flag: str,
    text: str,
    *,
    required: bool = False,
    default: timedelta | None = None,
) -> None:
    text = f"{text}, such as 30s, 15m, 12h or 90d"
    parser.add_argument(
        flag, type=_age, metavar="AGE", required=required, default=default, help=text
    )


def _age(text: str) -> timedelta:
    if not re.fullmatch(r"[0-9]{1,8}(\.[0-9]+)?[smhd]", text):
        raise argparse.ArgumentTypeError("expected up to 8 digits and s, m, h or d, such as 90d")
    return timedelta(seconds=float(text[:-1]) * SECONDS_IN[text[-1]])
