"""Strict JSON for evidence and outcomes. The schema and the test vectors are in `data/`."""

from .._public import publish
from ._codec import configure_converter, from_dict, outcome_from_dict, to_dict
from ._errors import WireError
from ._stream import read
from ._text import dumps, loads, loads_outcome

__all__ = [
    "WireError",
    "configure_converter",
    "dumps",
    "from_dict",
    "loads",
    "loads_outcome",
    "outcome_from_dict",
    "read",
    "to_dict",
]

publish(globals())
