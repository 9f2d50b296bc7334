"""Which journal a command works on, and how a printed command names it again."""

import argparse
import os
import shlex
from typing import Any

from ..recording._internal import DEFAULT_SCHEMA, is_url
from ._output import JOURNAL_SETTING, without_password


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get(JOURNAL_SETTING) or None
    parser.add_argument(
        "--journal",
        required=default is None,
        default=default,
        metavar="LOCATION",
        help=f"a file's path or a postgresql:// URL; the default is ${JOURNAL_SETTING}",
    )
    group = parser.add_argument_group("for a journal in PostgreSQL")
    group.add_argument("--schema", metavar="NAME", help=f"the default is {DEFAULT_SCHEMA}")
    group.add_argument(
        "--trust-failover",
        action="store_true",
        help="your promise that any server which can become the primary has every commit that the "
        "old primary confirmed; synchronous replication alone is not enough",
    )
    group.add_argument(
        "--no-prepare", action="store_true", help="for a pooler without prepared statements"
    )


def check_flags(arguments: argparse.Namespace) -> None:
    """A flag that no journal would use is a sign of the wrong location."""
    to_server = is_url(getattr(arguments, "to", ""))
    if getattr(arguments, "to_schema", None) is not None and not to_server:
        raise ValueError("--to-schema: expected --to to be a postgresql:// URL")
    if (flags := _flags(arguments)) and not (to_server or is_url(arguments.journal)):
        raise ValueError(f"{flags[0]}: expected --journal to be a postgresql:// URL")


def options(
    arguments: argparse.Namespace, location: str, schema: str | None = None
) -> dict[str, Any]:
    """What the flags say for the journal at this location."""
    if not is_url(location):
        return {}
    schemas = (schema, arguments.schema, DEFAULT_SCHEMA)
    return {
        "schema": next(each for each in schemas if each is not None),
        "trust_failover": arguments.trust_failover,
        "prepare": not arguments.no_prepare,
    }


def command_line(arguments: argparse.Namespace, verb: str, *words: str, name: str = "") -> str:
    """A command for the same journal from any folder, with no password in it."""
    location, flags = arguments.journal, _flags(arguments)
    shown = without_password(location) if is_url(location) else os.path.abspath(location)
    has_password = is_url(location) and shown != location
    # The setting can supply the location again, with the password that we must not print.
    if not (has_password and location == os.environ.get(JOURNAL_SETTING)):
        flags.insert(0, f"--journal={shown}")
    target = ["--", name] if name.startswith("-") else [name] if name else []
    return " ".join(map(_quote, ["recovery-evidence", verb, *flags, *words, *target]))


def _quote(word: str) -> str:
    """For a POSIX shell. Control characters are spelt out, so the line survives being printed."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"


def _flags(arguments: argparse.Namespace) -> list[str]:
    given = {
        f"--schema={arguments.schema}": arguments.schema is not None,
        "--trust-failover": arguments.trust_failover,
        "--no-prepare": arguments.no_prepare,
    }
    return [flag for flag, is_given in given.items() if is_given]
