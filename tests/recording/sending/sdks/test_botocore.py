"""The botocore adapter, with real boto3 clients. The provider's count is the truth."""

import io
import itertools
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import methodcaller
from types import SimpleNamespace

import botocore.exceptions
import pytest

from recovery_evidence import InterruptionKind
from recovery_evidence.adapters import HttpWatcher, watched_clients
from recovery_evidence.adapters.botocore import watch
from recovery_evidence.recording import AttemptSealedError, Found, NotDoneError
from tests.support import python
from tests.support.deliveries import DONE, deliver, rotate
from tests.support.fault_server import Proxy
from tests.support.journals import COMPLETED, QUARANTINED, READY
from tests.support.providers import JSON, Provider, aws_error, reply, s3_error
from tests.support.sdks import AWS_CALLS, aws_client, aws_session

MODES = ["legacy", "standard", "adaptive"]
send = AWS_CALLS["sqs"]
ITEM = {"TableName": "orders", "Key": {"id": {"N": "17"}}}


@pytest.fixture
def mode(request):
    return rotate(MODES, request.node.name)


@pytest.fixture
def connect(stack):
    def connect(*faults, service="sqs", mode="standard", tls=False, proxied=False, **options):
        server = stack.enter_context(Provider(*faults, tls=tls))
        if proxied:
            proxy = stack.enter_context(Proxy()).open().url
            options["proxies"] = {"http": proxy, "https": proxy}
        return server, aws_client(stack, service, server.url, retries={"mode": mode}, **options)

    return connect


def run(operation, watcher, call, *arguments, **options):
    """The name of the error that one attempt ends with, if any."""
    try:
        with operation.attempt(watcher):
            call(*arguments, **options)
    except Exception as error:
        return type(error).__name__


def catching_twice(call):
    with suppress(Exception):
        call()
    call()


ROUTES = pytest.mark.parametrize(
    "route",
    [{}, {"tls": True}, {"proxied": True}, {"tls": True, "proxied": True}],
    ids=["plain", "TLS", "proxy", "tunnel"],
)


@ROUTES
def test_an_aws_call_whose_connection_is_refused_is_retried(connect, operation, mode, route):
    server, client = connect("refused", mode=mode, **route)
    watcher = watch(client)
    assert run(operation, watcher, send, client) is not None
    if route == {"proxied": True}:  # the proxy had the request, and answered 502
        assert operation.state is QUARANTINED
        return
    assert operation.state is READY
    client.meta.events.register("response-received", lambda **_: server.open())
    with operation.attempt(watcher):
        assert send(client)["ResponseMetadata"]["RetryAttempts"] == 1
    assert (server.commits, operation.state) == (1, COMPLETED)


@ROUTES
@pytest.mark.parametrize("fault", ["reset", "502"])
def test_an_aws_call_that_was_sent_is_never_retried(connect, operation, mode, route, fault):
    server, client = connect(f"commit, {fault}", mode=mode, **route)
    assert run(operation, watch(client), send, client) == "AttemptSealedError"
    assert (len(server.heads), server.commits, operation.state) == (1, 1, QUARANTINED)
    [request] = [cause.message for cause in operation.evidence.causes if cause.name == "Request"]
    assert (request.startswith("POST 127.0.0.1"), "502" in request) == (True, fault == "502")


def test_an_aws_call_on_a_connection_pooled_before_watch_is_still_marked(connect, operation):
    server, client = connect()
    send(client)
    server.faults.append("commit, reset")
    run(operation, watch(client), send, client)
    assert (server.commits, operation.state) == (2, QUARANTINED)


@pytest.mark.parametrize("mode", ["legacy", "standard"])
@pytest.mark.parametrize(
    ("service", "fault"),
    [
        ("dynamodb", reply(200, b"{}", JSON, "x-amz-crc32: 1", commits=True)),
        ("dynamodb", aws_error(400, "RequestTimeout", commits=True)),
        ("s3", reply(200, s3_error("InternalError"), commits=True)),
    ],
    ids=["bad checksum", "timeout as a 400", "error under a 200"],
)
def test_an_aws_failure_that_the_http_status_hides_is_not_resent(
    connect, operation, mode, service, fault
):
    server, client = connect(fault, service=service, mode=mode)
    assert run(operation, watch(client), AWS_CALLS[service], client) is not None
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_the_blocks_own_loop_is_refused_after_a_bad_checksum(stack, operation):
    server = stack.enter_context(Provider(reply(200, b"{}", "x-amz-crc32: 1", commits=True)))
    retries = {"mode": "legacy", "total_max_attempts": 1}
    client = aws_client(stack, "dynamodb", server.url, retries=retries)
    error = run(operation, watch(client), catching_twice, lambda: client.delete_item(**ITEM))
    assert (error, server.commits) == ("AttemptSealedError", 1)


@pytest.mark.parametrize("read", [methodcaller("read"), list], ids=["whole", "in chunks"])
def test_the_blocks_own_loop_is_refused_after_a_broken_streamed_response(connect, operation, read):
    server, client = connect("commit, truncated body", service="lambda")

    def invoke():
        read(client.invoke(FunctionName="ship")["Payload"])

    error = run(operation, watch(client), catching_twice, invoke)
    assert (error, server.commits) == ("AttemptSealedError", 1)


def test_a_retry_that_is_signed_into_another_url_is_still_a_repeat(connect, operation):
    server, client = connect("commit, reset")
    nonces = itertools.count()

    def sign(request, **_):
        request.url += f"?nonce={next(nonces)}"

    client.meta.events.register("request-created", sign)
    error = run(operation, watch(client), send, client)
    assert (error, server.commits) == ("AttemptSealedError", 1)


@pytest.mark.parametrize(("stops", "commits"), [(True, 1), (False, 3)])
def test_other_aws_calls_go_after_a_doubt_only_without_stop_on_doubt(
    connect, operation, stops, commits
):
    server, client = connect("commit, reset", service="dynamodb")
    with (
        suppress(AttemptSealedError, NotDoneError),
        operation.attempt(watch(client, stop_on_doubt=stops)),
    ):
        with pytest.raises(AttemptSealedError):
            client.delete_item(**ITEM)
        client.get_item(**ITEM)  # the same URL and body
        client.delete_item(**ITEM | {"TableName": "others"})
    assert (server.commits, operation.state) == (commits, QUARANTINED)


@pytest.mark.parametrize("tls", [False, True])  # over TLS the body is chunked, with a trailer
def test_an_upload_that_expects_100_continue_is_sent_once(connect, operation, mode, tls):
    server, client = connect("commit, reset", service="s3", mode=mode, tls=tls)
    body = io.BytesIO(bytes(300_000))
    error = run(operation, watch(client), client.put_object, Bucket="orders", Key="17", Body=body)
    assert [head["expect"] for head in server.heads] == ["100-continue"]
    assert (error, server.commits, operation.state) == ("AttemptSealedError", 1, QUARANTINED)


@pytest.mark.parametrize("promised", [False, True])
def test_an_upload_turned_away_before_its_body_is_resent_only_on_a_promise(
    connect, operation, promised
):
    server, client = connect("503 before the body", service="s3")
    watcher = watch(client, not_processed=lambda code: promised and code == "SlowDown")
    run(operation, watcher, AWS_CALLS["s3"], client)
    assert (server.commits, operation.state) == ((1, COMPLETED) if promised else (0, QUARANTINED))


def test_an_interim_response_is_never_taken_for_the_answer(connect, operation):
    server, client = connect("103 before the 100", service="s3")
    run(operation, watch(client, not_processed=lambda _: True), AWS_CALLS["s3"], client)
    assert (server.commits, operation.state) == (0, QUARANTINED)


@pytest.mark.parametrize("promised", [False, True])
def test_throttling_is_retried_by_botocore_and_refuted_only_on_a_promise(
    connect, operation, promised
):
    server, client = connect(*[aws_error(400, "ThrottlingException")] * 3)
    asked = []
    watcher = watch(client, not_processed=lambda code: asked.append(code) or promised)
    assert run(operation, watcher, send, client) == "ClientError"
    assert (asked, server.commits) == (["ThrottlingException"] * 3, 0)
    assert operation.state is (READY if promised else QUARANTINED)


def test_not_processed_is_never_asked_about_a_success(connect, operation):
    _, client = connect()
    run(operation, watch(client, not_processed=lambda _: True), send, client)
    assert operation.state is COMPLETED


def test_harmless_and_repeatable_get_the_operations_name(connect, operation):
    server, client = connect()
    watcher = watch(client, "ListQueues".__eq__, repeatable="SendMessage".__eq__)
    client.list_queues()
    with pytest.raises(AttemptSealedError, match="no attempt is open"):
        send(client)
    server.faults.append("commit, reset")
    assert (run(operation, watcher, send, client), server.commits) == (None, 3)


def test_a_resend_with_the_same_idempotency_token_goes_and_one_with_a_new_token_does_not(
    connect, operation
):
    server, client = connect(*["commit, reset"] * 10, service="dynamodb", mode="legacy")
    items = [{"Delete": ITEM}]
    error = run(
        operation,
        watch(client),
        catching_twice,
        lambda: client.transact_write_items(TransactItems=items),
    )
    assert (error, len(server.heads)) == ("AttemptSealedError", 10)  # DynamoDB's own ten tries


def test_a_token_that_is_also_another_parameters_value_makes_no_repeat(stack, operation):
    server = stack.enter_context(Provider("commit, reset"))
    client = aws_client(stack, "dynamodb", server.url, retries={"total_max_attempts": 1})
    with pytest.raises(NotDoneError), operation.attempt(watch(client, stop_on_doubt=False)):
        for order in ("order-17", "order-18"):
            items = [{"Delete": {"TableName": "orders", "Key": {"id": {"S": order}}}}]
            with suppress(botocore.exceptions.HTTPClientError):
                client.transact_write_items(TransactItems=items, ClientRequestToken=order)
    assert len(server.heads) == 2


def test_botocore_may_resend_a_get(connect, operation):
    server, client = connect("reset before the read", service="s3")
    assert run(operation, watch(client), client.get_object, Bucket="orders", Key="17") is None
    assert (len(server.heads), list(server.faults)) == (1, [])


def test_a_botocore_timeout_has_the_kind_timeout(stack, operation):
    server = stack.enter_context(Provider("commit, hang"))
    client = aws_client(stack, "sqs", server.url, timeout=0.2, retries={"total_max_attempts": 1})
    run(operation, watch(client), send, client)
    assert operation.evidence.kind is InterruptionKind.TIMEOUT


def test_a_refused_mark_sends_nothing_and_is_neither_wrapped_nor_retried(connect, operation, mode):
    server, client = connect(mode=mode)
    tries = []
    client.meta.events.register("request-created", lambda **_: tries.append(1))
    error = run(operation, watch(client), lambda: (operation.withdraw(), send(client)))
    assert (error, server.heads, tries) == ("AttemptSealedError", [], [1])


def test_threads_share_a_client_and_each_marks_its_own_attempt(connect, journal):
    server, client = connect("commit, reset", tls=True, proxied=True)
    watcher = watch(client)
    operations = [journal.operation(f"order-{number}") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: run(each, watcher, send, client), operations))
    states = [each.state for each in operations]
    assert (server.commits, states.count(COMPLETED), states.count(QUARANTINED)) == (8, 7, 1)


@pytest.mark.parametrize("where", ["before-call", "before-send", "session", "send"])
def test_code_that_may_send_in_botocores_place_is_marked_first(connect, operation, where):
    server, client = connect()

    def send_unseen(*_, **__):
        with socket.create_connection(server.socket.getsockname()) as connection:
            connection.sendall(b"POST / HTTP/1.1\r\n\r\n")
            connection.recv(1)
        raise OSError

    watcher = watch(client)
    if where == "session":
        client._endpoint.http_session = SimpleNamespace(send=send_unseen, close=lambda: None)
    elif where == "send":
        client._endpoint.http_session.send = send_unseen
    else:
        client.meta.events.register(f"{where}.sqs.SendMessage", send_unseen)
    run(operation, watcher, send, client)
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_a_stubbed_call_completes_its_operation(connect, operation):
    from botocore.stub import Stubber

    server, client = connect()
    with Stubber(client) as stubber:
        stubber.add_response("send_message", {})
        run(operation, watch(client), send, client)
    assert (server.heads, operation.state) == ([], COMPLETED)


def test_presigning_an_s3_url_needs_no_attempt(connect):
    server, client = connect(service="s3")
    watch(client)
    client.meta.events.register("before-call", lambda **_: None)
    url = client.generate_presigned_url("get_object", {"Bucket": "orders", "Key": "17"})
    assert url.startswith(f"{server.url}/orders/17")


def test_a_managed_upload_through_botocore_that_never_left_is_ready(connect, operation):
    from boto3.s3.transfer import TransferConfig

    _, client = connect("refused", service="s3")
    watcher = watch(client)
    upload = (io.BytesIO(b"17"), "orders", "17")
    config = TransferConfig(use_threads=False, preferred_transfer_client="classic")
    error = run(operation, watcher, client.upload_fileobj, *upload, Config=config)
    assert error == "EndpointConnectionError"
    assert operation.state is READY


THROUGH_AWSCRT = """
import contextlib, io, botocore.session
from s3transfer import crt
from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal
from tests.support.fault_server import FaultServer

for fault in ("commit, 200", "403"):
    with FaultServer(fault) as server:
        session, operation = botocore.session.Session(), MemoryJournal().operation("upload")
        options = {"region_name": "eu-west-1", "endpoint_url": server.url}
        keys = crt.BotocoreCRTCredentialsWrapper(session.get_credentials())
        client = crt.create_s3_crt_client(
            "eu-west-1", keys.to_crt_credentials_provider(), use_ssl=False, target_throughput=10**6
        )
        manager = crt.CRTTransferManager(client, crt.BotocoreCRTRequestSerializer(session, options))
        with contextlib.suppress(Exception), operation.attempt(watched_clients):
            manager.upload(io.BytesIO(b"17"), "orders", "17").result()
        print(server.commits, operation.state.name)
"""


@pytest.mark.large
def test_an_upload_that_awscrt_sends_from_c_is_marked():
    """awscrt changes how botocore signs, so it is installed apart, in the folder that is named."""
    if not (folder := os.environ.get("RECOVERY_EVIDENCE_AWSCRT")):
        pytest.skip("RECOVERY_EVIDENCE_AWSCRT is not set")
    result = python("-c", f"import sys; sys.path.append({folder!r})" + THROUGH_AWSCRT)
    assert result.stdout.splitlines() == ["1 COMPLETED", "0 QUARANTINED"], result.stderr


def test_a_managed_uploads_own_threads_belong_to_the_attempt(connect, operation):
    server, client = connect(service="s3")
    error = run(operation, watch(client), client.upload_fileobj, io.BytesIO(b"17"), "orders", "17")
    assert (error, server.commits, operation.state) == (None, 1, COMPLETED)


def test_watching_again_gives_the_same_watcher(connect):
    _, client = connect()
    watcher = watch(client)
    assert isinstance(watcher, HttpWatcher)
    assert watch(client) is watcher
    with pytest.raises(ValueError, match="other hooks"):
        watch(client, repeatable=bool)


def test_watch_refuses_a_boto3_resource_or_async_client_and_names_its_package(connect, monkeypatch):
    server, client = connect()
    with pytest.raises(TypeError, match=r"meta\.client, got boto3\.sqs\.ServiceResource"):
        watch(aws_session().resource("sqs", endpoint_url=server.url))

    async def close():  # as aiobotocore's has
        pass

    monkeypatch.setattr(client, "close", close)
    with pytest.raises(TypeError, match="a sync client .* got botocore.SQS"):
        watch(client)


INSTRUMENTED = """
import sentry_sdk
from contextlib import ExitStack, suppress
from opentelemetry.instrumentation.botocore import BotocoreInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.trace import TracerProvider
from sentry_sdk.integrations.boto3 import Boto3Integration
from recovery_evidence.adapters.botocore import watch
from recovery_evidence.recording import MemoryJournal
from tests.support.providers import Provider, aws_error
from tests.support.sdks import AWS_CALLS, aws_client

class Nowhere(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        pass

def drill():
    for faults in [("refused",), ("commit, reset",), (aws_error(400, "Throttled"),)]:
        with ExitStack() as stack:
            server = stack.enter_context(Provider(*faults))
            client = aws_client(stack, "sqs", server.url, retries={"total_max_attempts": 1})
            operation = MemoryJournal().operation("order")
            with suppress(Exception), operation.attempt(watch(client, None, "Throttled".__eq__)):
                AWS_CALLS["sqs"](client)
            print(server.commits, operation.state.name)

for instrumentor in (BotocoreInstrumentor(), URLLib3Instrumentor()):
    instrumentor.instrument(tracer_provider=TracerProvider())
drill()
sentry_sdk.init(
    "http://key@127.0.0.1/1", transport=Nowhere, traces_sample_rate=1,
    auto_enabling_integrations=False, integrations=[Boto3Integration()],
)
drill()
"""


@pytest.mark.large
def test_plain_opentelemetry_and_sentry_keep_the_safe_retries():
    result = python("-c", INSTRUMENTED)  # both patch classes for good
    assert result.stdout.splitlines() == ["0 READY", "1 QUARANTINED", "0 READY"] * 2, result.stderr


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("ThrottlingException", (QUARANTINED, NotDoneError)),
        ("ConditionalCheckFailedException", DONE),
    ],
)
def test_swallowed_throttling_is_not_done_though_its_status_is_a_declines(connect, code, ending):
    _, client = connect(*[aws_error(400, code)] * 3)

    def ship():
        with suppress(botocore.exceptions.ClientError):
            send(client)

    assert deliver(ship, watched_clients) == ending


def test_a_loop_cannot_send_an_aws_write_again_after_a_303(connect, operation):
    server, client = connect(*[reply(303, b"{}", "Location: /done", commits=True)] * 2)
    error = run(operation, watch(client), catching_twice, lambda: send(client))
    assert (error, server.commits) == ("AttemptSealedError", 1)


def test_botocore_still_follows_s3s_redirect_to_a_buckets_region(connect, operation):
    region = "x-amz-bucket-region: eu-west-1"
    moved = reply(301, s3_error("PermanentRedirect"), region, commits=False)
    server, client = connect(moved, service="s3")
    assert run(operation, watch(client), client.delete_object, Bucket="orders", Key="17") is None
    assert (server.commits, operation.state) == (1, COMPLETED)


def test_a_lookup_may_use_the_watched_aws_client(connect, operation):
    server, client = connect("commit, reset")
    run(operation, watch(client), send, client)
    operation.reconcile(find=lambda _: client.list_queues() and Found(None))
    assert (len(server.heads), operation.state) == (2, COMPLETED)
