"""The decorator that `Journal.once` gives: what it checks, and its two wrappers."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial, wraps
from typing import Any

from ..._bounds import MAX_CALL_SHAPES
from ..._checks import wrong_type
from .._live.plan import check_watchers
from .._reconcile import check_hooks
from .._recorder import Source
from .._threads import run_blocking
from .arguments import check_no_data_is_left_out
from .call import OnceCall, Options, Prepared
from .functions import apparent_signature, is_async, is_behind_wrapper, label_of
from .hooks import Shape, fit
from .results import Converter, form_of
from .templates import from_template, parameters_in
from .wrappers import check_no_argument_is_added, check_no_argument_is_kept

_Function = Callable[..., Any]


def make_decorator(options: Options, converter: Converter | None) -> _Function:
    expected = "a template, or a function of the call's arguments"
    if not (isinstance(options.name, str) or callable(options.name)):
        wrong_type("name", options.name, expected)
    if not (
        options.intent is ... or isinstance(options.intent, str | None) or callable(options.intent)
    ):
        wrong_type("intent", options.intent, expected)
    if converter is not None and not isinstance(converter, Converter):
        wrong_type("converter", converter, "a cattrs converter")
    check_watchers(options.watchers)
    check_hooks(options.find, options.void)
    return partial(_decorate, options, converter)


def _decorate(options: Options, converter: Converter | None, function: _Function) -> _Function:
    if not callable(function) or isinstance(function, staticmethod):
        wrong_type("once", function, "a function; @staticmethod and @classmethod go above it")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("once: expected a function, got a generator function")
    is_awaited = is_async(function)
    for option, hook in (("find", options.find), ("void", options.void)):
        if is_async(hook) and not is_awaited:
            raise TypeError(f"{option}: async hooks need an async function")
    wrap = _wrap_async if is_awaited else _wrap
    return wraps(function)(wrap(function, options.source, _preparer(options, converter, function)))


def _preparer(
    options: Options, converter: Converter | None, function: _Function
) -> Callable[..., Prepared]:
    """Check what can be checked now, and give a function that checks the rest for one call.

    That depends only on how the call is spelled, so it is done once for each spelling.
    """
    signature = apparent_signature(function)
    given = {option: getattr(options, option) for option in ("name", "intent", "find", "void")}
    texts = {option: text for option, text in given.items() if isinstance(text, str)}
    templates = {option: from_template(option, text, signature) for option, text in texts.items()}
    check_call = None
    if options.intent is ... and isinstance(options.name, str) and signature is not None:
        name, in_name = templates["name"], parameters_in("name", options.name, signature)

        def checked_name(*arguments: Any, **keywords: Any) -> str:
            check_no_data_is_left_out(signature.bind(*arguments, **keywords), in_name)
            return name(*arguments, **keywords)

        templates["name"] = checked_name
    if texts and signature is not None and is_behind_wrapper(function):
        check_no_argument_is_kept(function)
        fields = set[str]().union(*(parameters_in(*each, signature) for each in texts.items()))
        check_call = partial(check_no_argument_is_added, signature, fields)
    form = cache(partial(form_of, function, converter))
    with suppress(NameError):  # a method may return its own class: the first call tries again
        form()

    @lru_cache(MAX_CALL_SHAPES)
    def prepare(positional: int, *keywords: str) -> Prepared:
        try:
            known_form = form()
        except NameError as error:
            raise TypeError(f"once: cannot read the function's return type: {error}") from None
        shape = Shape(positional, keywords)
        if check_call is not None:
            check_call(shape)
        hooks = {
            option: fit(option, hook, signature, shape)
            for option, hook in given.items()
            if callable(hook)
        }
        return Prepared(function, label_of(function), known_form, options, **hooks | templates)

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
