"""What the provider does with the writes of one case: it honours their keys, and commits them."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs

from ..text import printable
from .effects import Effects, Route
from .messages import Answer, Request, error_answer
from .provider import Provider, call_plainly

_OFTEN_REPEATABLE = ("PUT", "DELETE")
_SEND_IT_ELSEWHERE = (307, 308)
_EMPTY_FORM_PART = b"\r\n\r\n\r\n--"  # the next boundary comes right after a part's headers


@attrs.frozen(kw_only=True)
class CheckOptions:
    """What all the cases of one check share."""

    provider: Provider
    harmless: Callable[[Any], object] | None
    repeatable: Callable[[Any], object] | None
    idempotency_key: str | Callable[[Any], object] | None
    has_own_count: bool
    # For each key that the provider has seen: the answer to each request, by its digest.
    answers_by_key: dict[str, dict[bytes, Answer]] = attrs.Factory(dict)
    case_names: list[str] = attrs.Factory(list)

    @property
    def key_header(self) -> str:
        return self.idempotency_key.lower() if isinstance(self.idempotency_key, str) else ""

    def key_of(self, request: Request) -> str:
        """The key that the provider honours, or nothing."""
        if callable(self.idempotency_key):
            key = call_plainly("idempotency_key", self.idempotency_key, request)
            return "" if key is None else str(key)
        return request.headers.get(self.key_header, "")


@attrs.define(kw_only=True)
class Arrival:
    """What is kept of a request. Digests stand for whatever may be large or secret."""

    route: Route
    is_write: bool
    connection: int
    earlier_requests: int
    digest: bytes  # of the method, the whole URL and the body
    empty_parts: int  # of a form or of JSON, or 1 if the whole body is empty
    keys: dict[str, bytes] = attrs.Factory(dict)  # the headers that look like idempotency keys
    has_key_in_body: bool = False
    has_committed: bool = False


def digest_of(request: Request) -> bytes:
    head = f"{request.method} {request.headers.get('host')}{request.path}?{request.query}\n"
    # A form gets a new random boundary each time that it is built.
    boundary = request.headers.get("content-type", "").partition("boundary=")[2].strip('"')
    return hashlib.sha256(head.encode() + request.body.replace(boundary.encode(), b"")).digest()


def count_empty_parts(request: Request) -> int:
    """A file that was not rewound leaves an empty part, and a used generator an empty array."""
    return request.body.count(_EMPTY_FORM_PART) + request.body.count(b"[]") if request.body else 1


class Tally:
    def __init__(self, options: CheckOptions, effects: Effects) -> None:
        self.writes: list[Arrival] = []
        self.reused_key_on: Route | None = None
        self._options = options
        self._effects = effects
        self._commits: Counter[Route] = Counter()
        self._committed_digests: set[bytes] = set()

    def add(self, request: Request, write: Arrival) -> None:
        for name, value in request.headers.raw:
            if "idempoten" in name.lower() or name.lower() == self._options.key_header:
                write.keys[name] = hashlib.sha256(value.encode()).digest()
        write.has_key_in_body = b"idempoten" in request.body.lower()
        self.writes.append(write)

    def deliver(self, request: Request, write: Arrival) -> tuple[Answer, str]:
        """Give the write to the provider. Gives the answer, and what became of it in words."""
        key = self._options.key_of(request)
        known = self._options.answers_by_key.setdefault(key, {}) if key else {}
        if write.digest in known:
            return known[write.digest], "the provider knew its key, and repeated its answer"
        # A client that follows a redirect rightly takes its key along to the new path.
        if any(each.status not in _SEND_IT_ELSEWHERE for each in known.values()):
            self.reused_key_on = write.route
            answer = error_answer(422, "this idempotency key came with another request before")
            return answer, "the provider refused it, as its key had come with another request"
        answer = known[write.digest] = self._options.provider(request)
        if answer.status >= 400:
            return answer, "the provider refused it"
        return answer, self._commit(request, write)

    def _commit(self, request: Request, write: Arrival) -> str:
        repeatable = self._options.repeatable
        if repeatable is not None and call_plainly("repeatable", repeatable, request):
            if write.digest in self._committed_digests:
                return "the provider got the very same request again, which changes nothing"
            self._committed_digests.add(write.digest)
        write.has_committed = True
        if self._options.has_own_count:
            return "the provider accepted it"
        effect = self._effects.of(write.route)
        self._commits[effect] += 1
        return "the provider committed it" + (" again" if self._commits[effect] > 1 else "")

    def hint(self) -> str:
        """A sentence on two commits of one effect that may explain them, or nothing."""
        latest: dict[Route, Arrival] = {}
        for write in self.writes:
            effect = self._effects.of(write.route)
            if write.has_committed:
                if effect in latest and (hint := self._compare(latest[effect], write)):
                    return hint
                latest[effect] = write
        return ""

    def _compare(self, earlier: Arrival, later: Arrival) -> str:
        for header in sorted(earlier.keys.keys() & later.keys.keys()):
            name = printable(header)
            if earlier.keys[header] != later.keys[header]:
                return f"Here, the {name} header changed from one try to the next."
            if header.lower() != self._options.key_header:
                return (
                    f"Here, both tries had the same {name} header. If the real provider honours "
                    f'it, pass idempotency_key="{name}".'
                )
        if earlier.route != later.route:
            return "Here, an id in the path changed from one try to the next."
        if earlier.digest != later.digest or self._options.has_own_count:
            return ""
        if later.has_key_in_body:
            return (
                "Here, both tries had the same body, which seems to hold a key. If the real "
                "provider honours it, pass idempotency_key=, a function that gives a request's key."
            )
        if later.route.method in _OFTEN_REPEATABLE:
            return (
                f"Here, both tries were the same {later.route.method}. If the real provider acts "
                "once on those, and does not append, pass repeatable=, a function that is true "
                "for this request."
            )
        return ""
