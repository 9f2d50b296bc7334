"""requests. Each send asks the session for an adapter, which may be of any class."""

import sys
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from typing_extensions import override

from ..._threads import run_blocking
from ..exchange import ClientCall, Exchange, Sending, begin
from ..places import Place, find_place
from ..request import make_request
from ..rules import Rules, rules_of
from ..wrapper import MOCKS, Handlers, Library, defining_package, is_our_wrapper
from .http_client import Method
from .urllib3 import reaches_wrappers, watch_body

# An adapter with its own version of any of these may never reach our wrappers.
_ROUTING = ("send", "get_connection_with_tls_context", "proxy_manager_for", "cert_verify")

# The hooks of the request that is being sent. A redirect's request is a copy, which shares them.
_hooks: ContextVar[object] = ContextVar("recovery_evidence.requests", default=None)


def _call(send: Method, session: Any, /, request: Any, **options: Any) -> Any:
    if find_place() is None and rules_of(session) is None:
        return send(request, **options)
    _cover_own_get_adapter(session, send)
    around, hooks = _hooks.get(), getattr(request, "hooks", None)
    if hooks is around:
        return send(request, **options)
    try:
        _hooks.set(hooks)
        with ClientCall():
            return send(request, **options)
    finally:
        _hooks.set(around)


def _cover_own_get_adapter(session: Any, send: Method) -> None:
    """A subclass or a mock may choose the adapter without calling the method that we wrap."""
    own = vars(session).get("get_adapter")
    is_covered = type(own) is partial and own.func is _get_adapter
    is_plain = is_our_wrapper(type(session).get_adapter) and defining_package(send) == "requests"
    if not is_covered and (own is not None or not is_plain):
        get = own or (lambda url: type(session).get_adapter(session, url))
        vars(session)["get_adapter"] = partial(_get_adapter, get, session)


def _get_adapter(get: Method, session: Any, /, url: str) -> Any:
    adapter, rules = get(url), rules_of(session)
    if type(adapter) is _SeenAdapter or (rules is None and find_place() is None):
        return adapter
    return _SeenAdapter(adapter, rules)


class _SeenAdapter:
    """Stands in for an adapter, which other sessions may share, and passes all else through."""

    _adapter: Any
    _rules: Rules | None

    def __init__(self, adapter: object, rules: Rules | None) -> None:
        vars(self).update(_adapter=adapter, _rules=rules)

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        return type(self._adapter)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_adapter"), name)

    @override
    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._adapter, name, value)

    def send(self, request: Any, *arguments: Any, **options: Any) -> Any:
        sending = _begin(request, self._rules)
        if sending is None:
            return self._adapter.send(request, *arguments, **options)
        with sending:
            _mark_if_unknown(sending, self._adapter, request.url, options.get("proxies"))
            response = self._adapter.send(request, *arguments, **options)
            vars(response)["connection"] = self  # auth flows send their next request through this
            _note_answer(sending, request, response)
        return response


def _begin(request: Any, rules: Rules | None) -> Sending | None:
    def make_exchange(place: Place | None) -> Exchange:
        body = b"" if request.body is None else request.body
        seen = make_request(request.method, request.url, request.headers.items(), body)
        stream = getattr(body, "fields", body)  # requests-toolbelt's forms
        return Exchange(place, seen, client=rules, subject=request, stream=stream)

    return begin(request.method, request.url, make_exchange, is_watched=rules is not None)


def _mark_if_unknown(sending: Sending, adapter: Any, url: str, proxies: Any) -> None:
    others = {defining_package(getattr(adapter, name, None)) for name in _ROUTING} - {"requests"}
    is_plain = others <= {*MOCKS} and reaches_wrappers(_manager(adapter, url, proxies))
    if others or not is_plain:
        run_blocking(sending.mark_at_once(hides_resends=not is_plain, blocking=True))


def _manager(adapter: Any, url: str, proxies: Any) -> object:
    utils = sys.modules["requests"].utils
    if proxy := utils.select_proxy(url, proxies):
        return adapter.proxy_manager_for(utils.prepend_scheme_if_needed(proxy, "http"))
    return adapter.poolmanager


def _note_answer(sending: Sending, request: Any, response: Any) -> None:
    status = response.status_code if isinstance(response.status_code, int) else 200  # a mock
    try:
        if status < 200 and not (status == 101 and "upgrade" in request.headers):
            failure = sys.modules["requests"].ConnectionError
            raise failure(f"got the interim response {status}, and no final one")
        watch_body(response.raw, sending)
        sending.answered(status, response.headers.items(), subject=response)
    except BaseException:
        if response.raw is not None:
            response.close()
        raise


def _is_timeout(library: ModuleType, error: Any) -> bool:
    if isinstance(error, library.ConnectionError) and not isinstance(error, library.Timeout):
        # A timeout in the response's body is wrapped as a connection error.
        timeout = sys.modules["urllib3"].exceptions.ReadTimeoutError
        return any(isinstance(each, timeout) for each in error.args)
    return isinstance(error, library.Timeout)


_SESSION: Handlers = {"Session.send": _call, "Session.get_adapter": _get_adapter}
LIBRARIES = [Library("requests", _SESSION, _is_timeout)]
