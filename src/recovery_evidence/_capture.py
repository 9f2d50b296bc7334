"""Reads an exception's name, message and stack, and cuts them to the bounds.

An exception's class can override almost anything with code that raises. Recording a failure must
not fail in turn, so nothing here relies on such code.
"""

import re
from collections.abc import Callable, Sequence

from ._util.bounds import MAX_NAME_CHARS, MAX_STACK_FRAMES, MAX_TEXT_CHARS

# The built-in descriptors, which a class or metaclass cannot replace with code that raises.
_name_of = type.__dict__["__name__"].__get__
_traceback_of = BaseException.__dict__["__traceback__"].__get__

# A stored frame may be read on another machine, so only its path can say whose code it is.
_OURS = r"(^|[\\/])recovery_evidence[\\/]"
_INSTALLED = r"^<|[\\/](site|dist)-packages[\\/]|/lib(64)?/(python|pypy)\d|\\Lib\\"


def type_name(error: BaseException) -> str:
    return _escape_surrogates(_name_of(type(error)))[:MAX_NAME_CHARS] or "<unnamed>"


def message(error: BaseException, describe: Callable[[BaseException], str | None]) -> str | None:
    try:
        text = describe(error)
        return None if text is None else _escape_surrogates(text)[:MAX_TEXT_CHARS]
    except KeyboardInterrupt:
        raise
    except BaseException:
        return None


def stack(error: BaseException) -> tuple[str, ...]:
    """The innermost frames, in call order. Long text keeps its end, which has the line number."""
    frames = []
    entry = _traceback_of(error)
    while entry is not None:
        code = entry.tb_frame.f_code
        frame = f"{code.co_filename}:{entry.tb_lineno} in {code.co_name}"
        frames.append(_escape_surrogates(frame)[-MAX_NAME_CHARS:])
        entry = entry.tb_next
    kept = frames[-MAX_STACK_FRAMES:]
    # An SDK can fill the whole bound with its own frames, and an operator needs the caller's.
    if len(frames) > len(kept) and (own := callers_frame(frames)) and own not in kept:
        kept[0] = own
    return tuple(kept)


def callers_frame(frames: Sequence[str]) -> str | None:
    """The innermost frame that is not in Python's library, an installed package or this library.

    An application that is itself installed has none, and its outermost frame is given instead.
    """
    others = [frame for frame in frames if not re.search(_OURS, frame)]
    own = [frame for frame in others if not re.search(_INSTALLED, frame)] or others[:1]
    return own[-1] if own else None


def _escape_surrogates(text: str) -> str:
    return str.encode(text, errors="backslashreplace").decode()
