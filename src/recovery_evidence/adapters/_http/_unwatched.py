"""Reads from an error whether a write left through a client that nobody watches.

No hook of ours runs in such a client, so the error is all that there is. Many errors, such as a
cancellation or aiohttp's lost connection, do not name their request. Their traceback does: it
holds the library's own frame that was sending, with the client and the request.

What is found here can only forbid a retry. Finding nothing proves nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import dropwhile, takewhile
from operator import attrgetter
from traceback import walk_tb
from types import FrameType
from typing import Any

from ._outgoing import READ_METHODS
from ._registry import is_watched

# An attribute of the requests and responses of watched clients.
_WATCHED = "_recovery_evidence_watched"

# For each library: the functions that send, and how to get the method from their local names.
_SENDERS: dict[str, tuple[tuple[str, ...], Callable[[Any], object]]] = {
    "httpx": (("_send_single_request",), lambda names: names["request"].method),
    "httpx2": (("_send_single_request",), lambda names: names["request"].method),
    "requests": (("send",), lambda names: names["request"].method),
    "aiohttp": (("_connect_and_send_request",), lambda names: names["req"].method),
    "botocore": (("_make_api_call",), lambda names: names["request_dict"]["method"]),
    "urllib3": (("urlopen",), lambda names: names["method"]),
    "urllib.request": (("open",), lambda names: names["req"].get_method()),
    "http.client": (("request", "getresponse"), lambda names: names["self"]._method),
}
# For each library's class of responses: how to get the request's method from one.
_RESPONSES: dict[tuple[str, str], Callable[[Any], object]] = {
    ("httpx", "Response"): attrgetter("request.method"),
    ("httpx2", "Response"): attrgetter("request.method"),
    ("requests", "Response"): attrgetter("request.method"),
    ("aiohttp", "ClientResponse"): attrgetter("method"),
    ("urllib3", "HTTPResponse"): attrgetter("_original_response._method"),
    ("http", "HTTPResponse"): attrgetter("_method"),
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
    every_frame = [frame for each in errors for frame in _frames(each)]
    outside = list(takewhile(_is_outside_watched_sending, every_frame))
    frames = [frame for frame in outside if _library(frame)]
    held = [value for frame in frames for value in _possible_responses(frame)]
    has_watched_part = len(outside) < len(every_frame)
    if not has_watched_part:
        held += vars(errors[0]).values()  # each SDK has its own name for an error's response
        held += _responses_being_streamed(errors[0])
    if any(map(_answers_unwatched_write, held)):
        return True
    has_connected = not (
        any(type(each).__name__ in _UNSENT for each in errors)
        or any(frame.f_code.co_name in _CONNECTING for frame in frames)
    )
    if not (frames or has_watched_part):  # it lost its traceback, as on its way from a process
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


def _is_outside_watched_sending(frame: FrameType) -> bool:
    """False where a watched client sends a request or reads its body.

    Whatever runs inside such a frame is that client's transport, even if it is built on another
    client. The caller's hooks and auth flows run outside it.
    """
    if _module(frame).startswith("recovery_evidence.adapters."):
        return "hop" not in frame.f_locals
    if (library := _library(frame)) is None:
        return True
    owner = frame.f_locals.get("self")
    # botocore catches an error below our frame and raises it above, so its whole call counts.
    if library == "botocore":
        return not is_watched(owner)
    return _WATCHED not in getattr(owner, "__dict__", ())


def _find_unwatched_sender(frames: list[FrameType]) -> FrameType | None:
    """The outermost frame that was sending a write for a client that nobody watches."""
    for frame in frames:
        if (library := _library(frame)) in _SENDERS:
            functions, read_method = _SENDERS[library]
            if frame.f_code.co_name in functions and not is_watched(frame.f_locals.get("self")):
                with suppress(KeyError, AttributeError):  # it failed before it had a request
                    if _is_write(read_method(frame.f_locals)):
                        return frame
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
    frames = _frames(error)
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
    """The error, and those that a library or a watched client's transport raised it in place of.

    A wrapped error's traceback stops short of the client, so alone it cannot show who was watched.
    """
    errors, seen = [error], {id(error)}
    transport: list[FrameType] = []
    for outer in errors:
        frames = _frames(outer)
        transport += frames if transport else dropwhile(_is_outside_watched_sending, frames)
        for inner in (outer.__cause__, outer.__context__):
            if inner is not None and id(inner) not in seen and _stayed_inside(inner, transport):
                errors.append(inner)
                seen.add(id(inner))
    return errors


def _stayed_inside(error: BaseException, transport: list[FrameType]) -> bool:
    """Whether it was caught by a library, or by one of these frames."""
    if error.__traceback__ is None:  # urllib3 also chains errors that it never raised
        return _package(error) == "urllib3"
    catcher = error.__traceback__.tb_frame
    return _library(catcher) is not None or catcher in transport


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _kind(value: object) -> tuple[str, str]:
    return _package(value), type(value).__name__


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _library(frame: FrameType) -> str | None:
    module = _module(frame)
    return next((name for name in (module, module.partition(".")[0]) if name in _LIBRARIES), None)
