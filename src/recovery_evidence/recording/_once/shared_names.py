"""Refusing two functions that use one name, since the second would get the first one's result.

Nothing of this is stored. A function may be renamed or moved, and must still get its results.
"""

from collections import OrderedDict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..._util.bounds import MAX_REMEMBERED_NAMES
from .._storage.recorder import Source

_REMEDY = "give each a name of its own, or, if they do the same work, one `once(...)` object"


class Decorated(NamedTuple):
    """Which decorated function this is."""

    label: str
    is_async: bool
    twins: set[str]  # the labels of all functions under its decorator object, its own among them
    bound: list[object]  # what a `partial` adds, if no intent says whether that matters

    def does_other_work_than(self, other: "Decorated") -> bool:
        return other.label not in self.twins and other.is_async == self.is_async


# For each journal, the functions by their templates' patterns, and then by their labels.
_decorated: WeakKeyDictionary[Source, dict[str, dict[str, Decorated]]]
_decorated = WeakKeyDictionary()
# The function by the journal's location and the name that it completed. The oldest comes first.
_completed: OrderedDict[tuple[str, str], Decorated] = OrderedDict()


def claim_template(journal: Source, pattern: str, function: Decorated) -> None:
    known = _decorated.setdefault(journal, {}).setdefault(pattern, {})
    rivals = [each for each in list(known.values()) if function.does_other_work_than(each)]
    if rivals and function.label not in known:  # a `def` inside a function runs again and again
        raise TypeError(
            f"name: {function.label} would have the same names as {rivals[0].label}, "
            f"{pattern!r}; {_REMEDY}"
        )
    known[function.label] = function


def note_completion(location: str, name: str, function: Decorated) -> None:
    _completed[location, name] = function
    if len(_completed) > MAX_REMEMBERED_NAMES:
        _completed.popitem(last=False)


def check_replay(location: str, name: str, function: Decorated) -> None:
    earlier = _completed.get((location, name))
    if earlier is None:
        return
    # A `partial` may be made for each order, so its data is compared only for one name.
    has_other_data = earlier.twins is not function.twins and earlier.bound != function.bound
    if function.does_other_work_than(earlier) or (
        has_other_data and earlier.label == function.label
    ):
        raise TypeError(
            f"name: {name!r} was completed by {earlier.label}, so {function.label} did not run; "
            + _REMEDY
        )
