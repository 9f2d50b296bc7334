"""How much of a request's way out our hook can see.

A client's sending methods can be overridden, wrapped or mocked. Such code may send without passing
our hook, so adapters ask which package defines each method, and trust only the library's own.
"""

from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

# These answer in the server's place or pass a request on once, so they hide no resend.
MOCKS = ("respx", "responses")


class HookCoverage(NamedTuple):
    """How much of a request's way out our hook is sure to see."""

    first_byte: bool  # if not, the request is marked at once
    every_send: bool  # if not, no response refutes its mark


NO_COVERAGE = HookCoverage(first_byte=False, every_send=False)


def defining_package(method: Any) -> str:
    """The package that defines a method, or "" if that cannot be told."""
    function: Any = method.__func__ if type(method) is MethodType else method
    # A wrapt proxy forwards `__globals__` and `__class__`, so only `type` gives it away.
    if type(function) is FunctionType:
        module: str = function.__globals__.get("__name__") or ""
        return module.partition(".")[0]
    wrapper = getattr(function, "_self_wrapper", None)
    wrapper = wrapper.func if type(wrapper) is partial else wrapper
    # OpenTelemetry's are known to call what they wrap exactly once.
    if type(wrapper) in (FunctionType, MethodType) and defining_package(wrapper) == "opentelemetry":
        return defining_package(function.__wrapped__)
    return ""


def is_unpatched(owner: object, method: str, *packages: str) -> bool:
    """Whether the method is one of these packages' own, and no override, wrapper or mock."""
    return defining_package(getattr(owner, method, None)) in packages


def class_version(client: object, method: str) -> Any:
    """The method that our wrapper on the instance hides, as its class has it by now."""
    found = getattr(type(client), method)
    return MethodType(found, client) if hasattr(type(found), "__get__") else found  # or a mock


def wrong_client(client: object, expected: str) -> NoReturn:
    package = str(type(client).__module__).partition(".")[0]
    raise TypeError(f"client: expected {expected}, got {package}.{type(client).__name__}")
