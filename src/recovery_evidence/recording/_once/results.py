"""How a function's result becomes a receipt and comes back. Its return annotation decides.

The law: a replay equals the first result, field by field and type by type, or there is no receipt.
So each receipt is read back and compared before it is stored.
"""

import json
from collections.abc import Callable
from types import NoneType
from typing import Any

from ..._util.bounds import MAX_RECEIPT_CHARS
from ..._util.checks import check_text, wrong_type
from .._core.model import Receipt
from .comparison import is_same
from .converter import Converter, default_converter
from .introspection import return_type
from .misfits import ExplainedMisfitError, unless_it_misfits
from .result_types import check_storable
from .unions import names_its_member

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().decode


class ResultCodec:
    """Writes and reads one function's results. Both raise a misfit for what does not fit."""

    def __init__(self, function: Callable[..., Any], converter: Converter | None) -> None:
        self.type = return_type(function)
        self._converter = converter or default_converter(is_exact=True)
        self._converter_for_unknown_form = converter or default_converter(is_exact=False)
        if self.type not in (NoneType, str):
            check_storable(self.type, self._converter, is_ours=converter is None)

    def dump(self, value: Any) -> Receipt | None:
        if self.type is NoneType:
            return None
        if self.type is str:
            return Receipt(_checked(value), "text")
        if hasattr(value, "__next__") and type(value).__module__ in ("builtins", "itertools"):
            raise ExplainedMisfitError("reading an iterator such as `map` would use it up")
        text = _checked(_to_json(self._converter.unstructure(value, unstructure_as=self.type)))
        if not is_same(value, self._read(self._converter, text)):
            raise ExplainedMisfitError("it would come back with another value or type")
        return Receipt(text, "json")

    def load(self, receipt: Receipt | None) -> Any:
        if self.type is NoneType and (receipt is None or receipt.form == "unknown"):
            return None
        if receipt is None:
            raise ExplainedMisfitError("there is no receipt")
        if receipt.form == "json":
            return self._read(self._converter, receipt.text)
        if self.type is str:
            return receipt.text
        if receipt.form == "text":  # it was stored under `-> str`, and has to stay that text
            if not is_same(receipt.text, self._read(self._converter, _to_json(receipt.text))):
                raise ExplainedMisfitError("the stored text would come back as something else")
            return receipt.text
        with unless_it_misfits():
            return self._read(self._converter_for_unknown_form, receipt.text)
        return self._read(self._converter, receipt.text)  # a person may write what only this reads

    def _read(self, converter: Converter, text: str) -> Any:
        data = _from_json(text)
        if self.type in (str, NoneType):  # the caller's converter might turn anything into these
            converter = default_converter(is_exact=True)
        value = converter.structure(data, self.type)
        # cattrs would read any text or mapping as a list, by iterating over it.
        is_made_up = type(value) in (list, tuple, set, frozenset) and type(data) is not list
        if is_made_up and not (names_its_member(data) and sorted(map(str, value)) != sorted(data)):
            wrong_type("receipt", data, "a JSON array")
        return value


def _checked(text: Any) -> str:
    if type(text) is str and len(text) > MAX_RECEIPT_CHARS:
        raise ExplainedMisfitError(
            f"it is too long: {len(text)} characters, where a receipt holds {MAX_RECEIPT_CHARS}"
        )
    try:
        check_text("result", text, MAX_RECEIPT_CHARS)
    except (TypeError, ValueError) as error:
        raise ExplainedMisfitError(error) from None
    return str(text)
