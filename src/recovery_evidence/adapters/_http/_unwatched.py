"""Reads from an error whether a write left through a client that nobody watches.

No hook of ours runs in such a client, so the error is all that there is. Many errors, such as a
cancellation or aiohttp's lost connection, do not name their request. Their traceback does: it
holds the library's own frame that was sending, with the client and the request.

What is found here can only forbid a retry. Finding nothing proves nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from traceback import walk_tb
from types import FrameType
from typing import Any

from ._outgoing import READ_METHODS
from ._registry import is_watched

_WATCHED = (
    "_recovery_evidence_watched"  # an attribute of the requests and responses of watched clients
)

# For each library: the functions that send, and how to get the method from their local names.
_SENDERS: dict[str, tuple[tuple[str, ...], Callable[[Any], object]]] = {
    "httpx": (("_send_single_request",), lambda names: names["request"].method),
    "httpx2": (("_send_single_request",), lambda names: names["request"].method),
    "requests": (("send",), lambda names: names["request"].method),
    "aiohttp": (("_connect_and_send_request",), lambda names: names["req"].method),
    "botocore": (("_make_api_call",), lambda names: names["request_dict"]["method"]),
    "urllib3": (("urlopen",), lambda names: names["method"]),
    "urllib.request": (("open",), lambda names: names["req"].get_method()),
    "http.client": (("request", "getresponse", "read"), lambda names: names["self"]._method),
}
# For each library's class of responses: how to get the request's method from one.
_RESPONSES: dict[tuple[str, str], Callable[[Any], object]] = {
    ("httpx", "Response"): attrgetter("request.method"),
    ("httpx2", "Response"): attrgetter("request.method"),
    ("requests", "Response"): attrgetter("request.method"),
    ("aiohttp", "ClientResponse"): attrgetter("method"),
    ("urllib3", "HTTPResponse"): attrgetter("_original_response._method"),
}
_LIBRARIES = {*_SENDERS, "httpcore", "httpcore2"}

# A request has not left if it failed inside one of these functions, or with one of these errors.
_CONNECTING = {"connect", "_connect"}
_UNSENT = {
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol"),  # httpx
    *("InvalidSchema", "EmptyPoolError"),  # requests and urllib3
    *("EndpointConnectionError", "ConnectTimeoutError", "NoCredentialsError"),  # botocore
}


def note_watched(message: object) -> None:
    """Label a watched client's request or response, for errors that show nothing but that.

    `raise_for_status`, for one, raises after the client's call is over.
    """
    setattr(message, _WATCHED, True)


def find_unwatched_write(error: BaseException, before: BaseException | None) -> str | None:
    """The name of the error in this chain that shows such a write, if there is one.

    `before` was already being handled when the attempt began, so it is none of the attempt's.
    """
    pending: list[object] = [error]
    seen = {id(before)}
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            errors = _with_wrapped_errors(each)
            if _shows_unwatched_write(errors):
                return type(each).__name__
            seen.update(map(id, errors))
            for part in errors:
                pending += (part.__context__, part.__cause__)
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions
    return None


def _shows_unwatched_write(errors: list[BaseException]) -> bool:
    """`errors` is one error, and then those that it wraps."""
    frames = [
        frame for each in errors for frame, _ in walk_tb(each.__traceback__) if _library(frame)
    ]
    held = list(vars(errors[0]).values())  # each SDK has its own name for an error's response
    # A watched client's own frames can hold a response that `note_watched` has not had yet.
    if not any(is_watched(frame.f_locals.get("self")) for frame in frames):
        held += (value for frame in frames for value in _possible_responses(frame))
        held += _responses_being_streamed(errors[0])
    if any(map(_answers_unwatched_write, held)):
        return True
    has_connected = not (
        any(type(each).__name__ in _UNSENT for each in errors)
        or any(frame.f_code.co_name in _CONNECTING for frame in frames)
    )
    if not frames:  # the error lost its traceback, as on its way from another process
        return has_connected and _names_unwatched_write(errors[0])
    sender = _find_unwatched_sender(frames)
    # urllib follows a redirect by a call inside the first, which by then has its response.
    return sender is not None and (has_connected or "response" in sender.f_locals)


def _names_unwatched_write(error: BaseException) -> bool:
    request = vars(error).get("request") or vars(error).get("_request")
    return (
        _package(error) in _SENDERS
        and _is_write(getattr(request, "method", None))
        and not hasattr(request, _WATCHED)
    )


def _find_unwatched_sender(frames: list[FrameType]) -> FrameType | None:
    """The frame that was sending a write, in the library that the caller used."""
    library = _library(frames[0]) if frames else None
    if library not in _SENDERS:
        return None
    functions, read_method = _SENDERS[library]
    for frame in frames:
        if _library(frame) == library and frame.f_code.co_name in functions:
            with suppress(KeyError, AttributeError):  # it failed before it had built the request
                if _is_write(read_method(frame.f_locals)):
                    return None if is_watched(frame.f_locals.get("self")) else frame
    return None


def _possible_responses(frame: FrameType) -> list[object]:
    names = frame.f_locals
    found = [
        names.get("self"),
        names.get("response"),
        names.get("r"),
        *(names.get("history") or ()),
    ]
    if type(found[0]).__name__ == "StreamingBody":  # botocore's wrapper around urllib3's response
        found.append(vars(found[0]).get("_raw_stream"))
    return found


def _responses_being_streamed(error: BaseException) -> list[object]:
    """aiohttp's `content` has no link to its response, but the code that reads it holds that."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not any(_library(frame) == "aiohttp" for frame in frames):
        return []
    values = [value for frame in frames for value in list(frame.f_locals.values())]
    readers = {id(frame.f_locals.get("self")) for frame in frames} - {id(None)}
    responses = [value for value in values if _kind(value) == ("aiohttp", "ClientResponse")]
    return [response for response in responses if id(response.content) in readers]


def _answers_unwatched_write(response: Any) -> bool:
    """Whether this is an unwatched response to a write, or followed a write's redirect."""
    read_method = _RESPONSES.get(_kind(response))
    if read_method is None or hasattr(response, _WATCHED):
        return False
    with suppress(AttributeError, RuntimeError):  # one that was made by hand has no request
        responses = (response, *getattr(response, "history", ()))
        return any(_is_write(read_method(each)) for each in responses)
    return False


def _is_write(method: object) -> bool:
    return isinstance(method, str) and method.upper() not in READ_METHODS


def _with_wrapped_errors(error: BaseException) -> list[BaseException]:
    """The error, and those that the libraries raised it in place of.

    A wrapped error's traceback stops short of the client, so alone it cannot show who was watched.
    """
    errors, seen = [error], {id(error)}
    for outer in errors:
        for inner in (outer.__cause__, outer.__context__):
            if inner is not None and id(inner) not in seen and _stayed_inside_a_library(inner):
                errors.append(inner)
                seen.add(id(inner))
    return errors


def _stayed_inside_a_library(error: BaseException) -> bool:
    if error.__traceback__ is None:  # urllib3 also chains errors that it never raised
        return _package(error) == "urllib3"
    return _library(error.__traceback__.tb_frame) is not None  # the frame that caught it


def _kind(value: object) -> tuple[str, str]:
    return _package(value), type(value).__name__


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _library(frame: FrameType) -> str | None:
    module = str(frame.f_globals.get("__name__"))
    return next((name for name in (module, module.partition(".")[0]) if name in _LIBRARIES), None)
