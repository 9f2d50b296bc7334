"""The `decide` command."""

import argparse
import sys
from contextlib import nullcontext

from .. import InterruptionEvidence, RetryDisposition, decide, explain, wire
from ._output import EXIT_HELD, EXIT_OK, complain, say, say_json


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


def _decide_file(path: str, as_json: bool) -> int:
    label = "standard input" if path == "-" else path
    if path == "-" and sys.stdin is None:
        return complain(f"{label}: it is closed")
    status = None
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            live = not file.seekable()
            for evidence in wire.read(file):
                status = max(status or EXIT_OK, _report(evidence, as_json))
                if live:
                    sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        return complain(f"{label}: {error.strerror}")
    except wire.WireError as error:
        return complain(f"{label}: {error}")
    if status is None:
        return complain(f"{label}: expected at least one record, but it is empty")
    return status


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
        say(verdict.value, attempt.operation if attempt else "-", ",".join(reasons) or "-")
    return EXIT_OK if verdict is RetryDisposition.SAFE_TO_RETRY else EXIT_HELD
