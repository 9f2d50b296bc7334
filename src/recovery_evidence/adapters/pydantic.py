"""Field types that hold evidence and outcomes in pydantic models. Needs the `pydantic` extra.

They read and write the strict form of `recovery_evidence.wire`, and have its JSON schema. pydantic
parses the JSON before a field sees it, so a repeated key cannot be refused here.

Example:
    >>> import pydantic
    >>> from recovery_evidence.adapters.pydantic import Outcome
    >>> class Job(pydantic.BaseModel):
    ...     outcome: Outcome
    >>> Job(outcome={"version": 1, "category": "completed"}).outcome.category
    <TerminalCategory.COMPLETED: 'completed'>
"""

import json
from collections.abc import Callable
from importlib.resources import files
from typing import Annotated, Any

import attrs

from .. import InterruptionEvidence, wire
from .. import Outcome as _Outcome
from .._util.extras import needs_extra

with needs_extra("pydantic"):
    from pydantic_core import CoreSchema, PydanticCustomError, core_schema

__all__ = ["Evidence", "Outcome"]


@attrs.frozen
class _WireForm:
    cls: type
    from_dict: Callable[[object], object]
    definition: str  # its name in the shipped schema

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> CoreSchema:
        serialization = core_schema.plain_serializer_function_ser_schema(wire.to_dict)
        return core_schema.no_info_plain_validator_function(self._read, serialization=serialization)

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> dict[str, Any]:
        shipped = json.loads((files(wire) / "data" / "schema.json").read_bytes())["$defs"]
        return {"title": self.cls.__name__, **_inline(shipped[self.definition], shipped)}

    def _read(self, data: object) -> object:
        if type(data) is self.cls:
            return data
        try:
            return self.from_dict(data)
        except wire.WireError as error:
            # pydantic's errors are sent in JSON responses, so they get the text and not the error.
            raise PydanticCustomError("wire_error", "{fault}", {"fault": str(error)}) from None


def _inline(schema: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` with its definition, since pydantic refuses one that it did not make."""
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].removeprefix("#/$defs/")], definitions)
    return {key: _inline(value, definitions) for key, value in schema.items()}


Evidence = Annotated[
    InterruptionEvidence, _WireForm(InterruptionEvidence, wire.from_dict, "evidence")
]
"""The type of a field that holds an `InterruptionEvidence`."""

Outcome = Annotated[_Outcome, _WireForm(_Outcome, wire.outcome_from_dict, "outcome")]
"""The type of a field that holds an `Outcome`."""
