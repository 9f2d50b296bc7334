"""The `recovery-evidence` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from typing_extensions import override

from . import _decide, _operator
from ._output import EXIT_BAD_INPUT, complain, printable

__all__ = ["main"]

_EXIT_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    parser: argparse.ArgumentParser = _Parser(
        prog="recovery-evidence",
        description="Decide from evidence whether interrupted work may run again.",
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {version('recovery-evidence')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _decide.add_command(commands)
    _operator.add_commands(commands)
    arguments = parser.parse_args(argv)

    if sys.stdout is None:
        return complain("standard output: it is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except OSError as error:
        # Not everything was judged or shown, so this must not look like success.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            complain(f"standard output: {error.strerror}")
        return EXIT_BAD_INPUT
    return status
