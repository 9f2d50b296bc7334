"""How one method of another library is wrapped, and how to tell whose code a method is."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial, update_wrapper
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .._context import put_back

# It gets the method that it stands in for, which is bound, then the object, and then the arguments.
Handler = Callable[..., Any]
Handlers = Mapping[str, Handler]

# These answer in the server's place or pass a request on once, so they hide no resend.
MOCKS = ("respx", "responses")


def make_wrapper(theirs: Any, handler: Handler, *, may_run_twice: bool = False) -> Any:
    """Someone else may wrap our wrapper, and we then wrap theirs, since it may never call ours.

    If it does call ours, the handler must not run twice. So the outer one of our wrappers leaves a
    note for as long as it runs, and an inner one that finds the note only passes the call on.
    """
    running = _running_wrappers(handler)
    # A mock is no descriptor, so it is called without the object.
    bind = theirs.__get__ if hasattr(type(theirs), "__get__") else lambda *_: theirs

    def wrapper(self: object, /, *arguments: Any, **options: Any) -> Any:
        method, around = bind(self, type(self)), running.get()
        if around and around[0] is not wrapper:
            return method(*arguments, **options)
        note = [wrapper]
        try:
            running.set(note)
            return handler(method, self, *arguments, **options)
        finally:
            note.clear()  # a task or a thread may have copied the context
            running.set(around)

    async def async_wrapper(self: object, /, *arguments: Any, **options: Any) -> Any:
        method, around = bind(self, type(self)), running.get()
        if around and around[0] is not async_wrapper:
            return await method(*arguments, **options)
        note = [async_wrapper]
        try:
            running.set(note)
            return await handler(method, self, *arguments, **options)
        finally:
            note.clear()
            put_back(running, note, around)

    def wrapper_without_note(self: object, /, *arguments: Any, **options: Any) -> Any:
        return handler(bind(self, type(self)), self, *arguments, **options)

    sync_wrapper = wrapper_without_note if may_run_twice else wrapper
    ours = async_wrapper if inspect.iscoroutinefunction(handler) else sync_wrapper
    update_wrapper(ours, theirs, updated=())
    # OpenTelemetry takes its own wrapper off by the attributes of whichever is on top. Ours then
    # goes with it, and the next attempt puts ours back.
    vars(ours).update(vars(theirs) if type(theirs) is FunctionType else {}, _wraps=theirs)
    return ours


class Library(NamedTuple):
    module: str
    handlers: Handlers
    """By the path of each method in the module, such as `"Client.send"`."""
    is_timeout: Callable[[ModuleType, object], bool] | None = None
    """For the library's timeouts that are no `TimeoutError`."""
    make_wrapper: Callable[[Any, Handler], Any] = make_wrapper


@cache
def _running_wrappers(handler: Handler) -> ContextVar[list[Any] | None]:
    return ContextVar("recovery_evidence.wrapper", default=None)


def is_our_wrapper(method: object) -> bool:
    # A wrapt proxy forwards `__globals__` and `__class__`, so only `type` gives it away.
    return type(method) is FunctionType and method.__globals__ is globals()


def defining_package(method: Any) -> str:
    """The package whose code runs when this is called, or "" if that cannot be told.

    A client's sending methods can be overridden, wrapped or mocked, and such code may send without
    passing our wrappers. So we trust only a library's own methods.
    """
    function: Any = method.__func__ if type(method) is MethodType else method
    if is_our_wrapper(function):
        return defining_package(function._wraps)
    if type(function) is FunctionType:
        module: str = function.__globals__.get("__name__") or ""
        return module.partition(".")[0]
    wrapper = getattr(function, "_self_wrapper", None)
    wrapper = wrapper.func if type(wrapper) is partial else wrapper
    # OpenTelemetry's are known to call what they wrap exactly once.
    if type(wrapper) in (FunctionType, MethodType) and defining_package(wrapper) == "opentelemetry":
        return defining_package(function.__wrapped__)
    return ""
