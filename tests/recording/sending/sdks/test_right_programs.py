"""Programs that do nothing wrong still finish, with each of their effects made once."""

import io
import json
from unittest import mock

import aiohttp
import httpx
import pytest
from requests.auth import HTTPDigestAuth

from recovery_evidence.adapters import http_rules
from tests.support import python
from tests.support.app_server import AppServer
from tests.support.clients import Aiohttp, Httpx, Requests
from tests.support.deliveries import DONE
from tests.support.fault_server import FaultServer
from tests.support.journals import COMPLETED, QUARANTINED
from tests.support.providers import JSON, Provider, reply, s3_error, succeed
from tests.support.sdks import KEY, aws_client

MEGABYTE = 1024 * 1024
DIGEST_CLIENTS = {
    "httpx": Httpx,
    "requests": Requests,
    "aiohttp": lambda: Aiohttp(middlewares=[aiohttp.DigestAuthMiddleware("ann", KEY)]),
}


@pytest.mark.parametrize("library", DIGEST_CLIENTS)
def test_polling_under_digest_auth_with_a_new_challenge_each_time(library, stack, run):
    def app(request):
        if f'nonce="{len(polls)}"' not in request.headers.get("Authorization", ""):
            return 401, b"", f'WWW-Authenticate: Digest realm="r", nonce="{len(polls)}", qop="auth"'
        polls.append(request.body)
        return 200, b"ok"

    polls, server = [], stack.enter_context(AppServer(app))
    client = stack.enter_context(DIGEST_CLIENTS[library]())
    client.raw.headers.clear()
    if library != "aiohttp":
        client.raw.auth = (httpx.DigestAuth if library == "httpx" else HTTPDigestAuth)("ann", KEY)
    assert run(lambda: [client.send("POST", server.url, b"17") for _ in range(3)]) == DONE
    assert polls == [b"17"] * 3


def test_google_auth_refreshes_its_token_through_a_503_and_after_a_401(stack, run):
    from google.auth.transport.requests import AuthorizedSession
    from google.oauth2.credentials import Credentials

    token_statuses, charges = iter([200, 503, 200]), []

    def app(request):
        if request.path == "/token":
            token = {"access_token": str(len(server.requests)), "expires_in": 3600}
            return next(token_statuses), json.dumps(token).encode(), JSON
        if request.headers["Authorization"] == "Bearer 1":
            return 401, b""
        charges.append(request.body)
        return 200, b"ok"

    server = stack.enter_context(AppServer(app))
    stack.enter_context(mock.patch("google.auth._exponential_backoff.time"))
    secrets = {"refresh_token": KEY, "client_id": KEY, "client_secret": KEY}
    credentials = Credentials(None, token_uri=f"{server.url}/token", **secrets)
    session = stack.enter_context(AuthorizedSession(credentials))
    assert run(lambda: session.post(f"{server.url}/charge", b"17").raise_for_status()) == DONE
    assert (charges, len(server.requests)) == ([b"17"], 5)


def aws_reads(request):
    operation = request.headers.get("X-Amz-Target", "").rpartition(".")[2]
    return operation.startswith(("Describe", "Get", "List"))


@pytest.mark.parametrize(("status", "hooked"), [(200, False), (503, True), (503, False)])
def test_a_boto3_waiter_polls_by_post_and_needs_a_hook_only_for_a_5xx(stack, run, status, hooked):
    def table(status, state):
        return reply(status, json.dumps({"Table": {"TableStatus": state}}).encode(), commits=False)

    polls = [table(200, "CREATING"), table(status, "CREATING"), table(200, "ACTIVE")]
    server = stack.enter_context(Provider(succeed, *polls))
    client = aws_client(stack, "dynamodb", server.url)

    def work():
        client.update_table(TableName="orders")
        client.get_waiter("table_exists").wait(TableName="orders", WaiterConfig={"Delay": 0})

    state, _ = run(work, http_rules(harmless=aws_reads if hooked else None))
    assert (state, server.commits) == (COMPLETED if hooked or status == 200 else QUARANTINED, 1)


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize(("status", "hooked"), [(200, False), (500, True), (500, False)])
def test_a_multipart_upload_needs_a_hook_only_for_a_5xx(stack, run, status, hooked, threads):
    from boto3.s3.transfer import TransferConfig

    statuses, completed = [status], []

    def s3(request):
        if "partNumber=2" in request.path and statuses and statuses.pop() == 500:
            return 500, s3_error("InternalError")
        if request.command == "POST" and "uploadId" in request.path:
            completed.append(request.body.count(b"<Part>"))
        return 200, b"<Result><UploadId>17</UploadId></Result>", 'ETag: "17"'

    server = stack.enter_context(AppServer(s3))
    client = aws_client(stack, "s3", server.url)
    size = {"multipart_threshold": 5 * MEGABYTE, "multipart_chunksize": 5 * MEGABYTE}
    config = TransferConfig(use_threads=threads, **size)

    def work():
        client.upload_fileobj(io.BytesIO(bytes(11 * MEGABYTE)), "orders", "17", Config=config)

    def is_part(request):
        return "partNumber=" in request.url

    state, _ = run(work, http_rules(repeatable=is_part if hooked else None))
    assert (state, completed) == (
        (COMPLETED, [3]) if hooked or status == 200 else (QUARANTINED, [])
    )


@pytest.mark.large
def test_elasticsearch_fails_over_to_its_second_node(stack, run):
    import elasticsearch

    server = stack.enter_context(Provider())
    nodes = elasticsearch.Elasticsearch(
        [server.dead.url, server.url], randomize_nodes_in_pool=False
    )
    stack.enter_context(nodes)
    assert run(lambda: [nodes.index(index="a", document={"id": n}) for n in range(3)]) == DONE
    assert server.commits == 3


INSTRUMENTS = {
    "Sentry": """
import sentry_sdk
sentry_sdk.init(collector.replace("//", "//key@") + "/1", traces_sample_rate=1, shutdown_timeout=0)
def report():
    sentry_sdk.capture_message("paying")
    sentry_sdk.flush(20)
""",
    "OpenTelemetry": """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.trace import TracerProvider, export
tracing = TracerProvider(shutdown_on_exit=False)
exporter = OTLPSpanExporter(f"{collector}/v1/traces", timeout=0.3)
tracing.add_span_processor(export.BatchSpanProcessor(exporter, schedule_delay_millis=10))
RequestsInstrumentor().instrument(tracer_provider=tracing)
def report():
    tracing.get_tracer("shop").start_span("paying").end()
    time.sleep(0.5)
""",
}
PAYMENTS = """
import requests
from recovery_evidence.adapters import watched_clients
from tests.support.deliveries import deliver
for url in urls:
    print(deliver(lambda: (report(), requests.post(url)), watched_clients).state.name)
"""


@pytest.mark.large
@pytest.mark.parametrize("fault", ["refused", "503"])
@pytest.mark.parametrize("name", INSTRUMENTS)
def test_a_dead_collector_neither_blocks_a_payment_nor_costs_a_retry(stack, name, fault):
    """In a process of its own, as the instruments' patches cannot be undone."""
    collector, bank = (stack.enter_context(FaultServer(*each)) for each in ([fault] * 50, []))
    code = "import sys, time; _, collector, *urls = sys.argv" + INSTRUMENTS[name] + PAYMENTS
    result = python("-c", code, collector.url, bank.url, bank.dead.url, bank.url)
    assert result.stdout.split() == ["COMPLETED", "READY", "COMPLETED"], result.stderr
    assert (bank.commits, bool(collector.seen)) == (2, fault == "503")
