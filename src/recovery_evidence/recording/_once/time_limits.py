"""Telling a time limit from a value's own fault, when converting a result raises.

A queue's time limit, like Ctrl-C, is raised at whatever line is running, and its class can be
anything. But it comes once, while a value that cannot be converted fails the same way each time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cattrs


class SecondTry(NamedTuple):
    value: Any
    failure: Exception | None
    """Why there is no value."""
    interruption: BaseException | None
    """What came from outside, and still has to reach the caller."""


def try_again(convert: Callable[[Any], Any], value: Any, first: BaseException) -> SecondTry:
    """Convert the value after `first` was raised, until that works or an error repeats."""
    errors = [unwrapped(first)]
    while True:
        try:
            return SecondTry(convert(value), None, errors[-1])
        except Exception as failure:
            others = [each for each in errors if type(each) is not type(unwrapped(failure))]
            # With two different errors, only a third try shows which is the value's own.
            if len(errors) == 2 or not others:
                return SecondTry(None, failure, others[0] if others else None)
            errors.append(unwrapped(failure))
        except BaseException as interruption:
            if len(errors) == 2 or not isinstance(errors[0], Exception):
                raise  # someone insists, as with a second Ctrl-C
            errors.append(interruption)


def unwrapped(error: BaseException) -> BaseException:
    """What was raised inside cattrs or pydantic, which both put an error of their own around it."""
    if isinstance(error, cattrs.BaseValidationError):
        return unwrapped(error.exceptions[0])
    if type(error).__name__ == "PydanticSerializationError" and error.__cause__ is not None:
        return unwrapped(error.__cause__)
    return error
