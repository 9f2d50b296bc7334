"""Puts our wrappers on the libraries that are loaded, and on those that are imported later.

Nothing is wrapped until the process enters an attempt or watches a client. No lock is needed: two
threads that wrap at once leave one wrapper or two, and either works.
"""

import importlib
import importlib.util
import sys
from contextlib import suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType
from typing import Any

from .._storage.recorder import logger
from .libraries import (
    aiohttp,
    botocore,
    http_client,
    httplib2,
    httpx,
    logging,
    requests,
    smtplib,
    threads,
    urllib3,
)
from .places import find_place
from .wrapper import Library, is_our_wrapper

_FILES = (
    aiohttp,
    botocore,
    http_client,
    httplib2,
    httpx,
    logging,
    requests,
    smtplib,
    threads,
    urllib3,
)
_LIBRARIES = {library.module: library for each in _FILES for library in each.LIBRARIES}
_METHODS = {name: attrgetter(*library.handlers) for name, library in _LIBRARIES.items()}
_last_wrapped: dict[str, object] = {}
_logged: set[str] = set()
_being_found: ContextVar[str | None] = ContextVar("recovery_evidence.import", default=None)


def wrap_libraries() -> bool:
    """Restore each wrapper that is missing. False if some library is not as we expect."""
    if _import_hook not in sys.meta_path:
        sys.meta_path.insert(0, _import_hook)
    # Another thread may be in the middle of importing a library, and `import_module` waits for it.
    results = [_wrap(_LIBRARIES[name], importlib.import_module(name)) for name in _unwrapped()]
    return all(results)


def require_wrappers(*packages: str) -> None:
    """For `watch`, whose client has to refuse a request even before the first attempt."""
    wrap_libraries()
    for name in _unwrapped():
        if name.partition(".")[0] in packages:
            raise RuntimeError(f"{name} cannot be watched: it lacks a method that we wrap")


def are_libraries_wrapped() -> bool:
    return not _unwrapped()


def is_timeout(*errors: BaseException | None) -> bool:
    """Whether one of these is a timeout that its library does not derive from `TimeoutError`."""
    for name, library in _LIBRARIES.items():
        with suppress(AttributeError, TypeError):  # the library has changed, or is a mock
            is_theirs, module = library.is_timeout, sys.modules.get(name)
            if is_theirs and module and any(is_theirs(module, each) for each in errors):
                return True
    return False


def _unwrapped() -> list[str]:
    """Every attempt asks this, so methods that were all ours last time are only compared."""
    names = []
    for name, get_methods in _METHODS.items():
        if (module := sys.modules.get(name)) is not None:
            try:
                methods = get_methods(module)
            except AttributeError:
                methods = None
            if methods is not None and methods == _last_wrapped.get(name):
                continue
            if all(map(is_our_wrapper, methods if type(methods) is tuple else (methods,))):
                _last_wrapped[name] = methods
            else:
                names.append(name)
    return names


def _wrap(library: Library, module: ModuleType) -> bool:
    is_as_expected = True
    for path, handler in library.handlers.items():
        class_path, _, name = path.rpartition(".")
        try:
            cls = attrgetter(class_path)(module)
            theirs = next(vars(each)[name] for each in cls.__mro__ if name in vars(each))
            package = library.module.partition(".")[0]
            if not any(each.__module__.partition(".")[0] == package for each in cls.__mro__):
                raise TypeError  # a test's fake, which need not behave as our wrappers expect
            if not is_our_wrapper(theirs):
                setattr(cls, name, library.make_wrapper(theirs, handler))
        except (AttributeError, StopIteration, TypeError):
            is_as_expected = False
            if library.module not in _logged:
                _logged.add(library.module)
                logger.warning(
                    "%s.%s cannot be wrapped, so requests may go unseen, and every attempt counts "
                    "as marked from its start",
                    library.module,
                    path,
                )
    return is_as_expected


class _ImportHook:
    """Leaves the finding to the other finders, and wraps a library as soon as it has loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _LIBRARIES or _being_found.get() == name:
            return None
        token = _being_found.set(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _being_found.reset(token)
        if spec is not None and spec.loader is not None:
            spec.loader = _WrappingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _WrappingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if not _wrap(_LIBRARIES[name], module) and (place := find_place()) is not None:
            place.ledger.owner.note_unmarked_effect()


_import_hook = _ImportHook()
