"""The decorator that `Journal.once` gives, and its two wrappers."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

from ..._checks import wrong_type
from .._live.plan import check_watchers
from .._reconcile import check_hooks
from .._recorder import Recorder, Source
from .._threads import run_blocking
from .call import Call, Options
from .results import Converter, Form, form_of


def make_decorator(options: Options, converter: Converter | None) -> Callable[..., Any]:
    if not callable(options.name):
        wrong_type("name", options.name, "a function of the call's arguments")
    if options.intent is not None and not callable(options.intent):
        wrong_type("intent", options.intent, "a function of the call's arguments")
    if converter is not None and not isinstance(converter, Converter):
        wrong_type("converter", converter, "a cattrs converter")
    check_watchers(options.watchers)
    check_hooks(options.find, options.void)
    return partial(_decorate, options, converter)


def _decorate(
    options: Options, converter: Converter | None, function: Callable[..., Any]
) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, staticmethod):
        wrong_type("once", function, "a function; @staticmethod and @classmethod go above it")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("once: expected a function, got a generator function")
    is_async = inspect.iscoroutinefunction(function)
    if not is_async and any(map(inspect.iscoroutinefunction, (options.find, options.void))):
        raise TypeError("once: async hooks need an async function")
    form = cache(partial(form_of, function, converter))
    with suppress(NameError):  # a method may return its own class: the first call tries again
        form()
    wrap = _wrap_async if is_async else _wrap
    return wraps(function)(wrap(function, options.source, partial(_begin, options, form)))


def _begin(
    options: Options,
    form: Callable[[], Form],
    recorder: Recorder,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Call:
    try:
        known_form = form()
    except NameError as error:
        raise TypeError(f"once: cannot read the function's return type: {error}") from None
    return Call(options, known_form, recorder, arguments, keywords)


# Each loop goes round again only to enter an operation that reconciling has just moved on.


def _wrap(
    function: Callable[..., Any], source: Source, begin: Callable[..., Call]
) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        call = begin(source.current(), arguments, keywords)
        while call.answer is None:
            try:
                with call.gate as attempt:
                    return call.keep(attempt, function(*arguments, **keywords))
            except Exception as error:
                if not run_blocking(call.handle(error, blocking=True)):
                    raise
        return call.answer.value

    return wrapper


def _wrap_async(
    function: Callable[..., Any], source: Source, begin: Callable[..., Call]
) -> Callable[..., Any]:
    async def wrapper(*arguments: Any, **keywords: Any) -> Any:
        call = begin(await source.acurrent(), arguments, keywords)
        while call.answer is None:
            try:
                async with call.gate as attempt:
                    return call.keep(attempt, await function(*arguments, **keywords))
            except Exception as error:
                if not await call.handle(error, blocking=False):
                    raise
        return call.answer.value

    return wrapper
