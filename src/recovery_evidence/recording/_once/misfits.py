"""Telling a value that does not fit its type from an exception that only passes through.

A queue's time limit, like Ctrl-C, is raised at whatever line is running, also in a converter. It
has to reach the caller, so only the classes that converters raise count as a misfit.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import cattrs

_MISFITS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class ExplainedMisfitError(ValueError):
    """A misfit that we found ourselves. Its text holds nothing of the value, and may be logged."""


def is_misfit(error: BaseException) -> bool:
    cls = type(unwrapped(error))
    # cattrs raises a bare `Exception` for a value that is not among a `Literal`'s.
    return issubclass(cls, _MISFITS) or cls is Exception or cls.__module__ == "cattrs.errors"


@contextmanager
def unless_it_misfits() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_misfit(error):
            raise


def unwrapped(error: BaseException) -> BaseException:
    """What was raised inside cattrs or pydantic, which both put an error of their own around it."""
    if isinstance(error, cattrs.BaseValidationError):
        return unwrapped(error.exceptions[0])
    of_pydantic = getattr(sys.modules.get("pydantic_core"), "PydanticSerializationError", ())
    if isinstance(error, of_pydantic) and error.__cause__ is not None:
        return unwrapped(error.__cause__)
    return error
