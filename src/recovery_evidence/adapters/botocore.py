"""Marks for boto3 and botocore. Needs the `botocore` extra."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import override

from .. import Cause
from .._extras import needs_extra
from ..recording import AttemptRefusedError, JournalError
from ._http import (
    BLIND,
    Hook,
    Hop,
    HttpWatcher,
    Outgoing,
    Sight,
    author,
    is_unpatched,
    wrong_client,
)

with needs_extra("botocore"):
    from botocore import compat
    from botocore.client import BaseClient
    from botocore.exceptions import ConnectTimeoutError, HTTPClientError, ReadTimeoutError
    from botocore.response import StreamingBody

    from ._urllib3 import hook_manager, sending, watch_body

__all__ = ["watch"]

_CALL = "recovery_evidence"  # our key in the context that botocore keeps for each call
_TIMED_OUT = ("RequestTimeout", "RequestTimeoutException")  # a 408, which AWS sends as a 400

# A session with its own version of any of these may use connections that have no hook.
_ROUTING = ("send", "_get_connection_manager", "_get_proxy_manager")

# With awscrt installed, boto3 may give these S3 transfers to an HTTP client written in C.
_TRANSFERS = {"upload_file": "PutObject", "upload_fileobj": "PutObject", "copy": "CopyObject"}


def watch(
    client: object,
    harmless: Callable[[str], bool] | None = None,
    not_processed: Callable[[str], bool] | None = None,
    *,
    repeatable: Callable[[str], bool] | None = None,
) -> HttpWatcher:
    """Make a boto3 or botocore client mark the current attempt just before each first byte.

    `harmless` exempts an API operation by its name; any other outside an open attempt is refused.
    `not_processed` is your promise that an error code means that nothing happened.
    `repeatable` is your promise that an API operation may be sent again after it may have acted.
    """
    if not isinstance(client, BaseClient) or inspect.iscoroutinefunction(client.close):
        wrong_client(client, "a sync client of boto3 or botocore, such as a resource's meta.client")
    watcher = getattr(client._endpoint._do_get_response, "__self__", None)
    if isinstance(watcher, _Watcher):
        return watcher._again(harmless, not_processed, repeatable)
    return _Watcher(client, harmless, not_processed, repeatable)


class _Call:
    """One call of a client's method. Each of botocore's tries at it is a hop."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params  # botocore adds its idempotency token to these in place
        self.last: Hop | None = None

    def describe(self, request: Any, model: Any) -> Outgoing:
        if self.last is not None:
            return self.last.request  # signing it again may have changed its URL or body
        # Operations can differ by a header alone, as DynamoDB's GetItem and DeleteItem do.
        url, body = f"{request.url}?{model.name}", request.body or b""
        body = body.encode() if isinstance(body, str) else body
        body = body if isinstance(body, bytes) else None
        # Like an Idempotency-Key, a new token does not make the same request another one.
        # Its text may also be the value of another parameter, which does.
        tokens = [str(self.params.get(name) or "") for name in model.idempotent_members]
        for token in tokens:
            url, body = url.replace(token, "", 1), body and body.replace(token.encode(), b"", 1)
        return Outgoing(request.method, url, body, " ".join(tokens), upgrades=False)

    def reject_success(self, failure: Cause | BaseException) -> None:
        """botocore can turn a success down after we have seen it, as for a bad checksum."""
        if self.last is not None and self.last.status is not None and self.last.status < 300:
            self.last.failed(failure)


class _Watcher(HttpWatcher):
    """Wraps the endpoint's step that sends one try and parses its response."""

    _always_refuses_repeats = True

    def __init__(self, client: Any, *hooks: Hook | None) -> None:
        super().__init__(*hooks)
        self._client = client
        self._endpoint = client._endpoint
        self._theirs = vars(self._endpoint).get("_do_get_response")
        self._endpoint._do_get_response = self._try_once
        client.meta.events.register("before-parameter-build", self._on_call)
        client.meta.events.register("after-call-error", self._on_error)
        if compat.HAS_CRT and client.meta.service_model.service_name == "s3":
            for method, name in _TRANSFERS.items():
                if hasattr(client, method):
                    setattr(client, method, partial(self._transfer, name, getattr(client, method)))

    @override
    def _is_installed(self) -> bool:
        return bool(self._client._endpoint._do_get_response == self._try_once)

    @override
    def _is_timeout(self, error: BaseException) -> bool:
        return isinstance(error, (ConnectTimeoutError, ReadTimeoutError))

    def _on_call(self, params: dict[str, Any], model: Any, context: Any, **_: object) -> None:
        context[_CALL] = _Call(params)
        if not context.get("is_presign_request") and self._has_strangers("before-call", model):
            self._mark_at_once(model.name)

    def _on_error(self, exception: Exception, context: Any, **_: object) -> None:
        if _CALL in context:
            context[_CALL].reject_success(exception)

    def _transfer(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._mark_at_once(name)
        return method(*args, **kwargs)

    def _mark_at_once(self, name: str) -> None:
        """For a call that may never reach the endpoint."""
        hop = Hop(self, name, Outgoing("", name, None, None, upgrades=False))
        hop.mark()
        hop.landed()

    def _try_once(self, request: Any, model: Any, context: Any) -> tuple[Any, Exception | None]:
        """botocore may retry an error that this returns, but never one that it raises."""
        call: _Call = context.setdefault(_CALL, _Call({}))
        call.reject_success(Cause(name="RejectedResponse"))
        hop = call.last = Hop(self, model.name, call.describe(request, model))
        send = self._theirs or partial(type(self._endpoint)._do_get_response, self._endpoint)
        with hop.noting_failure():
            hop.admit()
            sight = self._hook_connections(request, model)
            if not sight.first_byte:
                hop.mark()
            with sending(hop):
                response, error = send(request, model, context)
            if error is None:
                _note_answer(hop, sight, *response)
                return response, None
            # botocore takes any error from inside a connection for a passing one, even our own.
            inner = error.kwargs.get("error") if isinstance(error, HTTPClientError) else None
            if isinstance(inner, (AttemptRefusedError, JournalError)):
                raise inner
            hop.failed(error)
            return None, error

    def _hook_connections(self, request: Any, model: Any) -> Sight:
        """Make the client's connections call the current hop, and say how much that shows."""
        endpoint, session = self._endpoint, self._endpoint.http_session
        if not hasattr(session, "_get_connection_manager"):
            return BLIND
        # Threads may each make a manager for one proxy, so every new one must start out hooked.
        hook_manager(session._manager)
        session._pool_classes_by_scheme = session._manager.pool_classes_by_scheme
        proxy = session._proxy_config.proxy_url_for(request.url)
        sight = hook_manager(session._get_connection_manager(request.url, proxy))
        is_plain = (
            self._theirs is None
            and is_unpatched(type(endpoint), "_do_get_response", "botocore")
            and is_unpatched(endpoint, "_send", "botocore")
            and all(is_unpatched(session, method, "botocore") for method in _ROUTING)
            and not self._has_strangers("before-send", model)
        )
        return sight if is_plain else BLIND

    def _has_strangers(self, event: str, model: Any) -> bool:
        """Whether a stub, or a handler that is not AWS's own, could answer in botocore's place."""
        events = self._client.meta.events
        name = f"{event}.{model.service_model.service_id.hyphenize()}.{model.name}"
        handlers = events._emitter._handlers.prefix_search(events._alias_event_name(name))
        return any(
            author(each) not in ("botocore", "boto3") or each.__module__ == "botocore.stub"
            for each in handlers
        )


def _note_answer(hop: Hop, sight: Sight, response: Any, parsed: dict[str, Any]) -> None:
    # S3 can send an error under a 200, and only the parsed status shows that.
    status = parsed.get("ResponseMetadata", {}).get("HTTPStatusCode", response.status_code)
    code = parsed.get("Error", {}).get("Code") if status >= 300 else None
    hop.answered(code, status, saw_every_send=sight.every_send and bool(code))
    if code in _TIMED_OUT:
        hop.failed(Cause(name=code))
    for body in parsed.values():
        if isinstance(body, StreamingBody):  # it checks its own length, in urllib3's place
            verify = partial(type(body)._verify_content_length, weakref.proxy(body))
            body._verify_content_length = hop.noting_failure()(verify)
    watch_body(response.raw, hop)
