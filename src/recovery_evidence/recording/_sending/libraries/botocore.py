"""botocore, which is under boto3. Each of its tries at a call is one exchange."""

import re
import sys
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from types import ModuleType
from typing import Any
from uuid import uuid4

import attrs

from .... import Cause
from ..._context import call_unseen
from ..._errors import AttemptRefusedError, JournalError
from ..._threads import run_blocking
from ..exchange import ClientCall, Exchange
from ..places import find_place, note_sent_outside
from ..request import Identity, Request, make_request
from ..rules import rules_of
from ..wrapper import Handlers, Library, defining_package
from .aws_tokens import is_trusted_token
from .http_client import Method
from .urllib3 import reaches_wrappers

_OURS = "_recovery_evidence"  # our key in a call's context, and on a transfer
_TIMED_OUT = ("RequestTimeout", "RequestTimeoutException")
_OTHER_REGION = (301, 302)  # S3's answers for a bucket elsewhere, which botocore follows
_TRY_LATER = re.compile(
    "Throttl|TooManyRequests|^(Request|Bandwidth)?LimitExceeded|ThroughputExceeded"
    "|PriorRequestNotComplete|TransactionInProgress"
)
_NOT_LET_IN = re.compile(
    "AccessDenied|ExpiredToken|RequestExpired|UnrecognizedClient|InvalidClientTokenId"
    "|(Invalid|Incomplete)Signature|MissingAuthenticationToken"
)
_REJECTED = Cause(name="RejectedResponse")
# A session with its own version of any of these may never reach our wrappers.
_ROUTING = ("send", "_get_connection_manager", "_get_proxy_manager")

# It stands for the current call, for as long as a stub or a handler may answer in botocore's place.
_stand_in: ContextVar[Exchange | None] = ContextVar("recovery_evidence.botocore", default=None)


@attrs.define
class _ApiCall:
    params: dict[str, Any]
    identity: Identity | None = None  # signing a retry may change its URL or its body
    last: Exchange | None = None


def _is_ours(endpoint: object) -> bool:
    return find_place() is not None or rules_of(endpoint) is not None


def _call(call: Method, client: Any, /, operation_name: str, api_params: Any) -> Any:
    if not _is_ours(client._endpoint):
        return call(operation_name, api_params)
    around = _stand_in.get()
    try:
        _stand_in.set(_mark_if_intercepted(client, operation_name, api_params))
        result = call(operation_name, api_params)
    except BaseException as error:
        if (stand_in := _stand_in.get()) is not None and stand_in is not around:
            _note_error(stand_in, error)
        raise
    else:
        if (stand_in := _stand_in.get()) is not None:
            stand_in.answered(200, ())
        return result
    finally:
        _stand_in.set(around)


def _mark_if_intercepted(client: Any, name: str, params: object) -> Exchange | None:
    endpoint, model = client._endpoint, client.meta.service_model.operation_model(name)
    if not _has_foreign_handlers(client.meta.events, "before-call", model):
        return None
    target = f"{model.metadata.get('targetPrefix', model.service_model.service_name)}.{name}"
    request = make_request(model.http["method"], endpoint.host, [("x-amz-target", target)], None)
    digest = sha256(ascii(params).encode()).digest()
    identity = Identity.of(request)._replace(query=name, content=digest)
    rules = rules_of(endpoint)
    exchange = Exchange(find_place(), request, client=rules, subject=name, identity=identity)
    with exchange.reading():
        run_blocking(exchange.mark_at_once(hides_resends=True, blocking=True))
    return exchange


def _has_foreign_handlers(events: Any, event: str, model: Any) -> bool:
    """Whether a stub, or a handler that is not AWS's own, could answer in botocore's place."""
    name = f"{event}.{model.service_model.service_id.hyphenize()}.{model.name}"
    if not hasattr(events, "_emitter"):
        return True
    return any(
        defining_package(each) not in ("botocore", "boto3") or each.__module__ == "botocore.stub"
        for each in events._emitter._handlers.prefix_search(events._alias_event_name(name))
    )


def _note_params(
    emit: Method, client: Any, /, api_params: Any, operation_model: Any, context: Any
) -> Any:
    params = emit(api_params, operation_model, context)  # these have their idempotency tokens
    if _is_ours(client._endpoint):
        context[_OURS] = _ApiCall(params)
    return params


def _try_until_done(
    send: Method, endpoint: object, /, operation_model: Any, request_dict: Any
) -> Any:
    if find_place() is None:
        return send(operation_model, request_dict)
    try:
        with ClientCall():  # botocore raises if it turns the last try's success down
            return send(operation_model, request_dict)
    except Exception as error:
        context = request_dict["context"]
        if _OURS in context and context[_OURS].identity is None:  # as when it has no credentials
            unsigned = sys.modules["botocore.awsrequest"].create_request_object(request_dict)
            _begin_try(endpoint, unsigned.prepare(), operation_model, context).failed(error)
        raise


def _try(send: Method, endpoint: Any, /, request: Any, operation_model: Any, context: Any) -> Any:
    """botocore may retry an error that this returns, but never one that it raises."""
    if not _is_ours(endpoint):
        return send(request, operation_model, context)
    with _begin_try(endpoint, request, operation_model, context) as exchange:
        if not _reaches_wire(send, endpoint, request.url, operation_model):
            run_blocking(exchange.mark_at_once(hides_resends=True, blocking=True))
        response, error = send(request, operation_model, context)
        if error is None:
            _note_answer(exchange, response[1], response[0].status_code, response[0].headers)
            return response, None
        # botocore takes any error from inside a connection for a passing one, even our own.
        inner = getattr(error, "kwargs", {}).get("error", error)
        if isinstance(inner, (AttemptRefusedError, JournalError)):
            raise inner
        exchange.failed(error)
        return None, error


def _begin_try(endpoint: object, sent: Any, model: Any, context: Any) -> Exchange:
    if (stand_in := _stand_in.get()) is not None:
        stand_in.answered(200, (), means=400)  # its mark stays, and the tries are judged instead
        _stand_in.set(None)
    call: _ApiCall = context.setdefault(_OURS, _ApiCall({}))
    status = call.last.hop.status if call.last and call.last.hop else None
    if call.last is not None and status is not None and status < 300:
        call.last.failed(_REJECTED)  # botocore has turned a success down, as for a bad checksum
    elif call.identity is not None and status in _OTHER_REGION:
        call.identity = call.identity._replace(origin=f"{call.identity.origin} elsewhere")
    body = b"" if sent.body is None else sent.body
    request = make_request(sent.method, sent.url, sent.headers.items(), body)
    call.identity = call.identity or _identity(request, model, call.params)
    call.last = Exchange(
        find_place(), request, client=rules_of(endpoint), subject=model.name, identity=call.identity
    )
    return call.last


def _identity(request: Request, model: Any, params: dict[str, Any]) -> Identity:
    # A loop's second call gets a new token, and is still a repeat. So the token is cut out, but
    # only once, as another parameter may have the same text.
    tokens = {name: str(params.get(name) or "") for name in model.idempotent_members}
    url, body = request.url, request.body
    for token in tokens.values():
        url, body = url.replace(token, "", 1), body and body.replace(token.encode(), b"", 1)
    identity = Identity.of(make_request(request.method, url, request.headers.items(), body))
    key = " ".join(token for name, token in tokens.items() if is_trusted_token(model, name))
    # The tries of one call are the same request, even if that is a stream of unknown length.
    content = identity.content or request.headers.get("x-amz-decoded-content-length") or uuid4().hex
    # Operations can differ by a header alone, as DynamoDB's GetItem and DeleteItem do.
    query = f"{identity.query}?{model.name}"
    return identity._replace(query=query, content=content, key=key.strip() or None)


def _reaches_wire(send: Method, endpoint: Any, url: str, model: Any) -> bool:
    session = endpoint.http_session
    methods = [send, endpoint._send, *(getattr(session, name, None) for name in _ROUTING)]
    if any(defining_package(each) != "botocore" for each in methods):
        return False
    manager = session._get_connection_manager(url, session._proxy_config.proxy_url_for(url))
    is_intercepted = _has_foreign_handlers(endpoint._event_emitter, "before-send", model)
    return reaches_wrappers(manager) and not is_intercepted


def _note_answer(exchange: Exchange, parsed: dict[str, Any], status: int, headers: Any) -> None:
    # S3 can send an error under a 200, and only the parsed status shows that.
    status = parsed.get("ResponseMetadata", {}).get("HTTPStatusCode", status)
    code = parsed.get("Error", {}).get("Code") if status >= 300 else None
    # botocore follows a redirect by sending the same call to another region.
    fields = [(name, value) for name, value in headers.items() if name.lower() != "location"]
    exchange.answered(status, fields, subject=code or None, means=_plain_status(status, code))


def _plain_status(status: int, code: str | None) -> int:
    """AWS mostly says "try later" and "not allowed" with a 400, which passes for a decline."""
    if code in _TIMED_OUT:
        return 408
    if status == 400 and _TRY_LATER.search(str(code)):
        return 429
    if status == 400 and _NOT_LET_IN.search(str(code)):
        return 403
    return 301 if status in _OTHER_REGION else status


def _note_error(exchange: Exchange, error: Any) -> None:
    if isinstance(error, sys.modules["botocore.exceptions"].ClientError):
        _note_answer(exchange, error.response, 500, {})
    else:
        exchange.failed(error)


def _is_timeout(library: ModuleType, error: object) -> bool:
    errors = sys.modules["botocore.exceptions"]
    return isinstance(error, (errors.ConnectTimeoutError, errors.ReadTimeoutError))


def _get_credentials(get: Method, source: object, /, *arguments: Any, **options: Any) -> Any:
    """This takes writes, which change nothing, and which may fail in the ordinary course."""
    return call_unseen(partial(get, *arguments, **options))


# With awscrt installed, boto3 may give an S3 transfer to an HTTP client that is written in C.


def _transfer(submit: Method, manager: object, /, request_type: str, call_args: Any) -> Any:
    method = {"get_object": "GET", "delete_object": "DELETE"}.get(request_type, "PUT")
    if (place := find_place()) is None:
        note_sent_outside(method)
        return submit(request_type, call_args)
    url = f"https://s3/{call_args.bucket}/{call_args.key}"
    exchange = Exchange(place, make_request(method, url, (), None))
    with exchange.reading():
        run_blocking(exchange.mark_at_once(hides_resends=True, blocking=True))
        future = call_unseen(submit, request_type, call_args)  # it stages a call, to sign it
        vars(future._coordinator)[_OURS] = exchange
    return future


def _await_transfer(wait: Method, transfer: object, /, *arguments: Any, **options: Any) -> Any:
    if (exchange := vars(transfer).pop(_OURS, None)) is None:
        return wait(*arguments, **options)
    with exchange.reading():
        result = wait(*arguments, **options)
    exchange.answered(200, ())
    return result


_CLIENT: Handlers = {
    "BaseClient._make_api_call": _call,
    "BaseClient._emit_api_params": _note_params,
}
_ENDPOINT: Handlers = {"Endpoint.make_request": _try_until_done, "Endpoint._do_get_response": _try}
_CREDENTIALS = (
    "CredentialResolver.load_credentials",
    "RefreshableCredentials.get_frozen_credentials",
    "RefreshableCredentials._refresh",
)
_CRT = {
    "CRTTransferManager._submit_transfer": _transfer,
    "CRTTransferCoordinator.result": _await_transfer,
}
LIBRARIES = [
    Library("botocore.client", _CLIENT),
    Library("botocore.endpoint", _ENDPOINT, _is_timeout),
    Library("botocore.credentials", dict.fromkeys(_CREDENTIALS, _get_credentials)),
    Library("botocore.tokens", {"DeferredRefreshableToken.get_frozen_token": _get_credentials}),
    Library("botocore.utils", {"IMDSRegionProvider.provide": _get_credentials}),
    Library("s3transfer.crt", _CRT),
]
