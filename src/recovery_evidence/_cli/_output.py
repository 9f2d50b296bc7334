"""What every command prints through, so that users' text cannot steer a terminal or a shell."""

import json
import re
import shlex
import sys
from contextlib import suppress

from ._passwords import masked

EXIT_OK = 0
EXIT_HELD = 1
EXIT_BAD_INPUT = 2

SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def inert(text: str) -> str:
    """Quote text that would run something if its line were pasted into a shell."""
    return shlex.quote(text) if re.search(r"""[`$;&|<>()'"\\!]""", text) else text


def say(*columns: str) -> None:
    print("\t".join(map(printable, columns)))


def say_json(data: object) -> None:
    print(json.dumps(data, separators=(",", ":")))


def complain(problem: str) -> int:
    with suppress(OSError):  # the status must tell, even if nothing else can
        print(f"recovery-evidence: {printable(masked(problem))}", file=sys.stderr)
    return EXIT_BAD_INPUT
