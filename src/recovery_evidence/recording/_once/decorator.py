"""The decorator that `Journal.once` gives: its types, what it checks, and its two wrappers."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cache, lru_cache, partial, wraps
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from ..._util.bounds import MAX_CALL_SHAPES
from ..._util.checks import wrong_type
from .._attempt.plan import check_watchers
from .._reconcile import check_hooks
from .._snapshot import Found
from .._storage.recorder import Source
from .._threads import run_blocking
from .call import OnceCall, Options, Prepared
from .converter import Converter
from .introspection import apparent_signature, bound_data, is_async, label_of
from .parameters import (
    check_no_argument_is_added,
    check_no_argument_is_kept,
    checked_hook,
    is_behind_wrapper,
)
from .results import ResultCodec
from .shared_names import Decorated, claim_template
from .templates import Template

_Function = Callable[..., Any]


_P = ParamSpec("_P")
_R = TypeVar("_R")
_Find_co = TypeVar("_Find_co", covariant=True)
_Void_co = TypeVar("_Void_co", covariant=True)

_MayAwait: TypeAlias = Awaitable[_R] | _R


class Decorator(Protocol):
    def __call__(self, function: Callable[_P, _R], /) -> Callable[_P, _R]: ...


class DecoratorWithHooks(Generic[_P, _Find_co, _Void_co]):
    """A checker sees the hooks first. So this carries their parameters and their answers' types.

    It takes only a function that fits them. No two overloads may match one function: mypy would
    then give up on its signature.
    """

    def __init__(self, decorate: Callable[[Any], Any]) -> None:
        self._decorate = decorate

    @overload
    def __call__(
        self: "DecoratorWithHooks[_P, _MayAwait[Found[_R] | None], _MayAwait[bool]]",
        function: Callable[_P, Coroutine[Any, Any, _R]],
        /,
    ) -> Callable[_P, Coroutine[Any, Any, _R]]: ...
    @overload
    def __call__(
        self: "DecoratorWithHooks[_P, None, bool]", function: Callable[_P, _R], /
    ) -> Callable[_P, _R]: ...
    @overload
    def __call__(
        self: "DecoratorWithHooks[_P, Found[_R] | None, bool]", function: Callable[_P, _R], /
    ) -> Callable[_P, _R]: ...
    def __call__(self, function: Any, /) -> Any:
        return self._decorate(function)


def make_decorator(options: Options) -> _Function:
    expected = "a template, or a function of the call's arguments"
    if not (isinstance(options.name, str) or callable(options.name)):
        wrong_type("name", options.name, expected)
    if not (isinstance(options.intent, str | None | type(...)) or callable(options.intent)):
        wrong_type("intent", options.intent, expected)
    if not isinstance(options.converter, Converter | None):
        wrong_type("converter", options.converter, "a cattrs converter")
    check_watchers(options.watchers)
    check_hooks(options.find, options.void)
    return partial(_decorate, options, set())


def _decorate(options: Options, twins: set[str], function: _Function) -> _Function:
    if not callable(function) or isinstance(function, staticmethod):
        wrong_type("once", function, "a function; @staticmethod and @classmethod go above it")
    bound = bound_data(function) if options.intent is ... else []
    identity = Decorated(label_of(function), is_async(function), twins, bound)
    for option, each in {"once": function, **options.hooks}.items():
        if inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each):
            raise TypeError(f"{option}: expected a function, got a generator function")
        if is_async(each) and (option in ("name", "intent") or not identity.is_async):
            raise TypeError(f"{option}: only `find` and `void` of an async function may be async")
    twins.add(identity.label)
    wrap = _wrap_async if identity.is_async else _wrap
    return wraps(function)(wrap(function, options.source, _preparer(options, identity, function)))


def _preparer(
    options: Options, identity: Decorated, function: _Function
) -> Callable[..., Prepared]:
    """Check what can be checked now, and give a function that checks the rest for one call.

    That depends only on how the call is spelled, so it is done once for each spelling.
    """
    signature = apparent_signature(function)
    fillers: dict[str, _Function] = {}
    name, in_templates = None, set[str]()
    if isinstance(options.name, str):
        name = Template("name", options.name, signature)
        fillers["name"] = name.whole_name if options.intent is ... else name.name
        in_templates |= name.parameters
    if isinstance(options.intent, str):
        intent = Template("intent", options.intent, signature)
        fillers["intent"] = intent.intent
        in_templates |= intent.parameters
    may_be_misled = bool(in_templates) and is_behind_wrapper(function)
    if may_be_misled:
        check_no_argument_is_kept(function)
    get_codec = cache(partial(ResultCodec, function, options.converter))
    with suppress(NameError):  # a method may return its own class: the first call tries again
        get_codec()
    if name is not None:
        claim_template(options.source, name.pattern, identity)

    @lru_cache(MAX_CALL_SHAPES)
    def prepare(positional: int, *keywords: str) -> Prepared:
        try:
            codec = get_codec()
        except NameError as error:
            raise TypeError(f"once: cannot read the function's return type: {error}") from None
        if may_be_misled and signature is not None:
            check_no_argument_is_added(signature, in_templates, positional, keywords)
        hooks = {
            option: checked_hook(option, hook, function, positional, keywords)
            for option, hook in options.hooks.items()
        }
        return Prepared(function, identity, codec, options, **hooks | fillers)

    return prepare


# Each loop goes round again only to enter an operation that reconciling has just moved on.


def _wrap(function: _Function, source: Source, prepare: Callable[..., Prepared]) -> _Function:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        prepared = prepare(len(arguments), *keywords)
        call = OnceCall(source.current(), prepared, arguments, keywords)
        try:
            while call.answer is None:
                try:
                    with call.gate as attempt:
                        return call.keep(attempt, function(*arguments, **keywords))
                except Exception as error:
                    if not run_blocking(call.handle(error, blocking=True)):
                        raise
            return call.answer.value
        finally:
            call.finish()

    return wrapper


def _wrap_async(function: _Function, source: Source, prepare: Callable[..., Prepared]) -> _Function:
    async def wrapper(*arguments: Any, **keywords: Any) -> Any:
        prepared = prepare(len(arguments), *keywords)
        call = OnceCall(await source.acurrent(), prepared, arguments, keywords)
        try:
            while call.answer is None:
                try:
                    async with call.gate as attempt:
                        return call.keep(attempt, await function(*arguments, **keywords))
                except Exception as error:
                    if not await call.handle(error, blocking=False):
                        raise
            return call.answer.value
        finally:
            call.finish()

    return wrapper
