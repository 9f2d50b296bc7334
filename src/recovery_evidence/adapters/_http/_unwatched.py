"""Reads from an error whether a write left through a client that nobody watches.

No hook of ours runs in such a client, so the error is all that there is. Many errors, such as a
cancellation or aiohttp's lost connection, do not name their request. Their traceback does: it
holds the library's own frame that was sending, with the client and the request.

What is found here can only forbid a retry. Finding nothing proves nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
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
            seen.add(id(each))
            if not _was_caught_by_a_library(each) and _shows_unwatched_write(each):
                return type(each).__name__
            pending += (each.__context__, each.__cause__, *each.args)
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions
    return None


def _shows_unwatched_write(error: BaseException) -> bool:
    errors = _with_wrapped_errors(error)
    frames = [
        frame for each in errors for frame, _ in walk_tb(each.__traceback__) if _library(frame)
    ]
    # A watched client's own frames can hold a response that `note_watched` has not had yet.
    is_in_watched_call = any(is_watched(frame.f_locals.get("self")) for frame in frames)
    if not is_in_watched_call and any(map(_answers_unwatched_write, _responses(error, frames))):
        return True
    has_connected = not (
        any(type(each).__name__ in _UNSENT for each in errors)
        or any(frame.f_code.co_name in _CONNECTING for frame in frames)
    )
    if not frames:  # the error lost its traceback, as on its way from another process
        return has_connected and _names_unwatched_write(error)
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


def _responses(error: BaseException, frames: list[FrameType]) -> Iterator[Any]:
    """The responses that the error carries or that its frames held, and their redirects."""
    found = list(vars(error).values())  # each SDK has its own name for the response
    for names in (frame.f_locals for frame in frames):
        found += (names.get("self"), names.get("response"), names.get("r"))
        found += names.get("history") or ()
    for each in found:
        if _package(each) in _SENDERS and type(each).__name__ in ("Response", "ClientResponse"):
            yield from (each, *getattr(each, "history", ()))


def _answers_unwatched_write(response: Any) -> bool:
    if hasattr(response, _WATCHED):
        return False
    try:
        return _is_write(getattr(response, "method", None) or response.request.method)
    except (AttributeError, RuntimeError):  # it was made by hand, and has no request
        return False


def _is_write(method: object) -> bool:
    return isinstance(method, str) and method.upper() not in READ_METHODS


def _with_wrapped_errors(error: BaseException) -> list[BaseException]:
    """The error, and those that the libraries caught and raised it in place of."""
    errors = {id(error): error}
    while True:
        inner = error.__context__ if error.__cause__ is None else error.__cause__
        if inner is None or id(inner) in errors or not _was_caught_by_a_library(inner):
            return list(errors.values())
        errors[id(inner)] = error = inner


def _was_caught_by_a_library(error: BaseException) -> bool:
    """A traceback begins at the frame that caught its error."""
    return error.__traceback__ is not None and _library(error.__traceback__.tb_frame) is not None


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _library(frame: FrameType) -> str | None:
    module = str(frame.f_globals.get("__name__"))
    return next((name for name in (module, module.partition(".")[0]) if name in _LIBRARIES), None)
