"""Reads an exception's name, message and stack, and cuts them to the bounds.

An exception's class can override almost anything with code that raises. Recording a failure must
not fail in turn, so nothing here relies on such code.
"""

from collections.abc import Callable

from ._bounds import MAX_NAME_CHARS, MAX_STACK_FRAMES, MAX_TEXT_CHARS

# The built-in descriptors, which a class or metaclass cannot replace with code that raises.
_name_of = type.__dict__["__name__"].__get__
_traceback_of = BaseException.__dict__["__traceback__"].__get__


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
        frames.append((entry.tb_frame.f_code, entry.tb_lineno))
        entry = entry.tb_next
    return tuple(
        _escape_surrogates(f"{code.co_filename}:{line} in {code.co_name}")[-MAX_NAME_CHARS:]
        for code, line in frames[-MAX_STACK_FRAMES:]
    )


def _escape_surrogates(text: str) -> str:
    return str.encode(text, errors="backslashreplace").decode()
