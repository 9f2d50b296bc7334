"""What every command prints through, so that no password shows and no text steers a terminal."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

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


JOURNAL_SETTING = "RECOVERY_EVIDENCE_JOURNAL"

# These err on the side of hiding, since an argument that is quoted in an error is often mistyped.
_LIKE_A_URL = re.compile(r"postgres|://|@.*/", re.DOTALL)
_IN_A_URL = {re.compile(r":(?!//).+@", re.DOTALL): ":***@", re.compile(r"\?.+", re.DOTALL): "?***"}
_ANYWHERE = {re.compile(r"password\s*=.+", re.DOTALL | re.IGNORECASE): "password=***"}

_masks: dict[str, str] = {}


def hide_passwords_of(argv: Iterable[str]) -> None:
    """From now on, `masked` hides whatever may be a password in these words or the setting."""
    _masks.clear()
    for word in (*argv, os.environ.get(JOURNAL_SETTING, "")):
        for pattern, mask in (_ANYWHERE | (_IN_A_URL if _LIKE_A_URL.search(word) else {})).items():
            for secret in pattern.findall(word):
                # An error may quote the word, and then it escapes quotes in one of two ways.
                for form in (secret, repr(secret)[1:-1], repr(f'{secret}"')[1:-2]):
                    _masks[form] = mask


def masked(message: str) -> str:
    for secret in sorted(_masks, key=len, reverse=True):
        message = message.replace(secret, _masks[secret])
    return message


def without_password(url: str) -> str:
    """A valid URL, less its passwords. libpq then looks for them in its usual places."""
    place, _, query = re.sub(r"(?<=://)([^:@/]*):[^@/]*@", r"\1@", url, count=1).partition("?")
    kept = [each for each in query.split("&") if each and not _is_secret(each.partition("=")[0])]
    return f"{place}?{'&'.join(kept)}" if kept else place


def _is_secret(key: str) -> bool:
    return unquote(key).strip().endswith(("password", "secret", "_key"))
