"""Requests and answers, as the caller's functions and the check's server see them."""

import json
from collections.abc import Iterable, Iterator, Mapping

import attrs
from typing_extensions import override

RawHeaders = list[tuple[str, str]]

# These describe one connection or its framing, so they are not passed on.
_HOP_HEADERS = frozenset(
    {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
)


def end_to_end(headers: Iterable[tuple[str, str]]) -> RawHeaders:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_HEADERS]


class Headers(Mapping[str, str]):
    """Ignores the case of names. The values of a repeated header are joined by commas."""

    def __init__(self, raw: RawHeaders) -> None:
        self.raw = raw
        self._values: dict[str, list[str]] = {}
        for name, value in raw:
            self._values.setdefault(name.lower(), []).append(value)

    @override
    def __getitem__(self, name: str) -> str:
        return ", ".join(self._values[name.lower()])

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    @override
    def __len__(self) -> int:
        return len(self._values)


@attrs.frozen
class Request:
    """What `provider` and the hooks get. Its repr leaves out whatever may hold a secret."""

    method: str
    path: str
    query: str = attrs.field(repr=False)
    headers: Headers = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)
    scheme: str = attrs.field(repr=False)


@attrs.frozen
class Answer:
    status: int
    headers: RawHeaders = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)


def json_answer(status: int, value: object) -> Answer:
    return Answer(status, [("Content-Type", "application/json")], json.dumps(value).encode())


def error_answer(status: int, message: str) -> Answer:
    return json_answer(status, {"error": {"message": f"check_http: {message}"}})
