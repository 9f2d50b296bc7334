"""Marks for boto3 and botocore. Needs the `botocore` extra."""

import inspect
import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import override

from .. import Cause
from .._extras import needs_extra
from ..recording import AttemptRefusedError, JournalError
from ._http import (
    NO_COVERAGE,
    HookCoverage,
    Hop,
    HttpWatcher,
    Outgoing,
    Settings,
    defining_package,
    is_trusted_token,
    is_unpatched,
    note_watched,
    wrong_client,
)

with needs_extra("botocore"):
    from botocore import compat
    from botocore.client import BaseClient
    from botocore.exceptions import ConnectTimeoutError, HTTPClientError, ReadTimeoutError
    from botocore.response import StreamingBody

    from ._urllib3 import Sending, hook_manager, watch_body

__all__ = ["watch"]

_CALL = "recovery_evidence"  # our key in the context that botocore keeps for each call
_TIMED_OUT = ("RequestTimeout", "RequestTimeoutException")  # a 408, which AWS sends as a 400
_OTHER_REGION = (301, 302)  # S3's answers for a bucket elsewhere, which botocore follows
_THROTTLED = re.compile("Throttl|TooManyRequests|RequestLimitExceeded|ThroughputExceeded")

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
    stop_on_doubt: bool = False,
) -> HttpWatcher:
    """Make an AWS client mark the current attempt just before each request's first byte.

    Call it once, where the client is made. From then on, a request that is not `harmless` raises
    `AttemptSealedError`, unsent, unless it is made in an attempt or in a `find` or `void` hook.

    Args:
        client: A sync client of boto3 or botocore. For a resource, give its `meta.client`.
        harmless: Your promise that a request changes nothing that matters, so that it needs no
            attempt and leaves no mark. It gets the API operation's name, such as `"ListQueues"`,
            and must answer a `bool`.
        not_processed: Your promise that a response means that nothing happened, which takes back
            that request's mark. It gets the error code, such as `"RequestThrottled"`.
        repeatable: Your promise that a request may go although it repeats one in doubt, which is
            one that was sent and then failed. It gets what `harmless` gets. It replaces the
            default, which allows GET, HEAD, OPTIONS and an unchanged idempotency token.
        stop_on_doubt: Once a request is in doubt, treat each later write of the attempt as a
            repeat, whatever its URL or body, and refuse it. Use it for an SDK that signs each
            resend afresh.

    Returns:
        The client's watcher, for `attempt` or `once`. You need not keep it if you give them
        `watched_clients`. Watching a client again gives the same watcher.

    Raises:
        TypeError: The client is of another kind, or an option has the wrong type.
        ValueError: The client is already watched with other options.

    Example:
        >>> import boto3
        >>> from recovery_evidence.adapters.botocore import watch
        >>> from recovery_evidence.recording import AttemptSealedError
        >>> keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        >>> sqs = boto3.client("sqs", "eu-west-1", endpoint_url="http://localhost", **keys)
        >>> watcher = watch(sqs, harmless=lambda name: name == "ListQueues")
        >>> try:
        ...     sqs.send_message(QueueUrl="orders", MessageBody="17")
        ... except AttemptSealedError:
        ...     print("not sent, as no attempt is open")
        not sent, as no attempt is open
    """
    if not isinstance(client, BaseClient) or inspect.iscoroutinefunction(client.close):
        wrong_client(client, "a sync client of boto3 or botocore, such as a resource's meta.client")
    settings = Settings(harmless, not_processed, repeatable, stop_on_doubt)
    watcher = getattr(client._endpoint._do_get_response, "__self__", None)
    if isinstance(watcher, _Watcher):
        return watcher._again(settings)
    return _Watcher(client, settings)._registered(client)


class _ApiCall:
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
        # A loop's second call gets a new token, and is still a repeat. So the token is cut out,
        # but only once, as another parameter may have the same text.
        tokens = {name: str(self.params.get(name) or "") for name in model.idempotent_members}
        for token in tokens.values():
            url, body = url.replace(token, "", 1), body and body.replace(token.encode(), b"", 1)
        key = " ".join(token for name, token in tokens.items() if is_trusted_token(model, name))
        return Outgoing(request.method, url, body, key, upgrades=False)

    def reject_success(self, failure: Cause | BaseException) -> None:
        """botocore can turn a success down after we have seen it, as for a bad checksum."""
        if self.last is not None and self.last.status is not None and self.last.status < 300:
            self.last.failed(failure)


class _Watcher(HttpWatcher):
    """Wraps the endpoint's step that sends one try and parses its response."""

    _always_refuses_repeats = True

    def __init__(self, client: Any, settings: Settings) -> None:
        super().__init__(*settings)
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
        context[_CALL] = _ApiCall(params)
        if not context.get("is_presign_request") and self._has_foreign_handlers(
            "before-call", model
        ):
            self._mark_at_once(model.name, model.http["method"])

    def _on_error(self, exception: Exception, context: Any, **_: object) -> None:
        if _CALL in context:
            context[_CALL].reject_success(exception)

    def _transfer(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._mark_at_once(name, "PUT")
        return method(*args, **kwargs)

    def _mark_at_once(self, name: str, method: str) -> None:
        """For a call that other code may send in botocore's place, so that we never see it."""
        hop = Hop(self, name, Outgoing(method, name, None, None, upgrades=False))
        hop.expects_answer = False
        hop.mark()
        hop.stop_sending()

    def _try_once(self, request: Any, model: Any, context: Any) -> tuple[Any, Exception | None]:
        """botocore may retry an error that this returns, but never one that it raises."""
        call: _ApiCall = context.setdefault(_CALL, _ApiCall({}))
        call.reject_success(Cause(name="RejectedResponse"))
        if call.last is not None and call.last.status in _OTHER_REGION:
            call.last.note_redirect_followed()
        hop = call.last = Hop(self, model.name, call.describe(request, model))
        note_watched(request)
        send = self._theirs or partial(type(self._endpoint)._do_get_response, self._endpoint)
        with hop.noting_failure():
            hop.admit()
            coverage = self._hook_connections(request, model)
            if not coverage.first_byte:
                hop.mark()
            with Sending(hop):
                response, error = send(request, model, context)
            if error is None:
                _note_answer(hop, coverage, *response)
                return response, None
            # botocore takes any error from inside a connection for a passing one, even our own.
            inner = error.kwargs.get("error") if isinstance(error, HTTPClientError) else None
            if isinstance(inner, (AttemptRefusedError, JournalError)):
                raise inner
            hop.failed(error)
            return None, error

    def _hook_connections(self, request: Any, model: Any) -> HookCoverage:
        """Make the client's connections call the current hop, and say how much that shows."""
        endpoint, session = self._endpoint, self._endpoint.http_session
        if not hasattr(session, "_get_connection_manager"):
            return NO_COVERAGE
        # Threads may each make a manager for one proxy, so every new one must start out hooked.
        hook_manager(session._manager)
        session._pool_classes_by_scheme = session._manager.pool_classes_by_scheme
        proxy = session._proxy_config.proxy_url_for(request.url)
        coverage = hook_manager(session._get_connection_manager(request.url, proxy))
        is_plain = (
            self._theirs is None
            and is_unpatched(type(endpoint), "_do_get_response", "botocore")
            and is_unpatched(endpoint, "_send", "botocore")
            and all(is_unpatched(session, method, "botocore") for method in _ROUTING)
            and not self._has_foreign_handlers("before-send", model)
        )
        return coverage if is_plain else NO_COVERAGE

    def _has_foreign_handlers(self, event: str, model: Any) -> bool:
        """Whether a stub, or a handler that is not AWS's own, could answer in botocore's place."""
        events = self._client.meta.events
        name = f"{event}.{model.service_model.service_id.hyphenize()}.{model.name}"
        handlers = events._emitter._handlers.prefix_search(events._alias_event_name(name))
        return any(
            defining_package(each) not in ("botocore", "boto3")
            or each.__module__ == "botocore.stub"
            for each in handlers
        )


def _plain_status(status: int, code: str | None) -> int:
    """AWS mostly says "try later" with a 400, which would pass for a decline."""
    try_later = code in _TIMED_OUT or _THROTTLED.search(str(code))
    return 429 if status in (400, 403) and try_later else status


def _note_answer(hop: Hop, coverage: HookCoverage, response: Any, parsed: dict[str, Any]) -> None:
    # S3 can send an error under a 200, and only the parsed status shows that.
    status = parsed.get("ResponseMetadata", {}).get("HTTPStatusCode", response.status_code)
    code = parsed.get("Error", {}).get("Code") if status >= 300 else None
    saw_every_send = coverage.every_send and bool(code)
    hop.answered(code, _plain_status(status, code), saw_every_send=saw_every_send)
    if code in _TIMED_OUT:
        hop.failed(Cause(name=code))
    for body in parsed.values():
        if isinstance(body, StreamingBody):  # it checks its own length, in urllib3's place
            verify = partial(type(body)._verify_content_length, weakref.proxy(body))
            body._verify_content_length = hop.noting_failure()(verify)
    watch_body(response.raw, hop)
