"""The `decide` command."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from .. import InterruptionEvidence, RetryDisposition, decide, explain, wire
from ._output import EXIT_HELD, EXIT_OK, complain, inert, say, say_json


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "decide",
        help="print the verdict for each evidence record",
        description="Print one line per record: the verdict, the operation and the reasons.",
        epilog="Exit status: 0 if every record is safe, 1 if any is quarantined, "
        "2 for bad, missing or empty input.",
    )
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="one JSON object, an array or JSON Lines; - is standard input",
    )
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    return max([_decide_file(path, arguments.json) for path in arguments.files])


class _BadInput(Exception):
    """Keeps a failure to read apart from a failure to print."""


def _decide_file(path: str, as_json: bool) -> int:
    statuses = set()
    try:
        for evidence, live in _records(path):
            statuses.add(_report(evidence, as_json))
            if live:
                sys.stdout.flush()
        if not statuses:
            raise _BadInput("expected at least one record, but it is empty")
    except (_BadInput, wire.WireError) as error:
        return complain(f"{'standard input' if path == '-' else path}: {error}")
    return max(statuses)


def _records(path: str) -> Iterator[tuple[InterruptionEvidence, bool]]:
    if path == "-" and sys.stdin is None:
        raise _BadInput("it is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            live = not file.seekable()
            for evidence in wire.read(file):
                yield evidence, live
    except OSError as error:
        raise _BadInput(error.strerror) from error


def _report(evidence: InterruptionEvidence, as_json: bool) -> int:
    verdict = decide(evidence)
    attempt = evidence.attempt
    reasons = [reason.value for reason in explain(evidence)]
    if as_json:
        say_json(
            {
                "verdict": verdict.value,
                "operation": attempt.operation if attempt else None,
                "attempt": attempt.number if attempt else None,
                "reasons": reasons,
            }
        )
    else:
        say(verdict.value, inert(attempt.operation) if attempt else "-", ",".join(reasons) or "-")
    return EXIT_OK if verdict is RetryDisposition.SAFE_TO_RETRY else EXIT_HELD
