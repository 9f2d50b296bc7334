"""Strict JSON for evidence and outcomes.

One piece of evidence, or one outcome, is called a record. A record with a missing, unknown or
repeated key, or with a value of the wrong type, is refused and never guessed at. The package's
`data` folder has a JSON schema, and test vectors for other languages.
"""

from .._util.public import publish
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
