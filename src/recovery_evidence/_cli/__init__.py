"""The `recovery-evidence` command."""

import io
import os
import sys
from collections.abc import Sequence

from ._output import EXIT_BAD_INPUT, complain, hide_passwords_of

__all__ = ["main"]

_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    # Python's own status for a crash is 1, which here means "held".
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except MemoryError:
        problem = "out of memory"  # said below, once the traceback has let go of that memory
    except Exception as error:
        problem = f"unexpected {type(error).__name__}: {error}"
    return complain(problem)


def _run(argv: Sequence[str]) -> int:
    hide_passwords_of(argv)
    from ._parser import make_parser  # loading it can run out of memory too

    arguments = make_parser().parse_args(argv)
    if sys.stdout is None:
        return complain("standard output: it is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except OSError as error:
        # Not everything was judged or shown, so this must not look like success.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            complain(f"standard output: {error.strerror}")
        return EXIT_BAD_INPUT
    return status
