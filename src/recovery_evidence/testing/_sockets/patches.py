"""Wraps functions of other modules for the length of a check, and puts them back."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import ModuleType
from typing import Any


class Patches(ExitStack):
    """Somebody may keep a wrapper, or wrap it in turn. After the check it only passes calls on."""

    def __init__(self) -> None:
        super().__init__()
        self._is_over = False
        self.callback(setattr, self, "_is_over", True)

    def replace(self, owner: object, name: str, value: object) -> None:
        earlier = vars(owner).get(name)  # None if a class only inherits it

        def undo() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if earlier is None else setattr(owner, name, earlier)

        self.callback(undo)
        setattr(owner, name, value)

    def wrap(self, owner: object, names: str, wrapper: Callable[..., Any]) -> list[tuple[Any, Any]]:
        """`wrapper` gets the original, and then its arguments. Gives each pair of old and new.

        `names` are separated by spaces. Those that this platform lacks are left out.
        """
        pairs = []
        for name in names.split():
            if original := getattr(owner, name, None):
                pairs.append((original, self._wrapped(original, wrapper)))
                self.replace(owner, name, pairs[-1][1])
        return pairs

    def _wrapped(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> object:
        @functools.wraps(original)
        def call(*args: Any, **options: Any) -> Any:
            if self._is_over:
                return original(*args, **options)
            return wrapper(original, *args, **options)

        @functools.wraps(original)
        async def call_and_await(*args: Any, **options: Any) -> Any:
            return await call(*args, **options)

        if inspect.iscoroutinefunction(original):
            return call_and_await
        # A class may keep a built-in function as an attribute, where it must not become a method.
        return staticmethod(call) if inspect.isbuiltin(original) else call


def loaded_modules() -> dict[str, ModuleType]:
    return {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType}


def rebind(modules: Collection[ModuleType], pairs: Collection[tuple[object, object]]) -> None:
    """Give every global of these modules that holds the first of a pair the second."""
    replacements = {id(old): new for old, new in pairs}
    for namespace in map(vars, modules):
        for name, value in namespace.copy().items():
            if id(value) in replacements:
                namespace[name] = replacements[id(value)]
