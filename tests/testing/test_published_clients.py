"""Published clients as they come, with their own retries, pauses and timeouts.

Each gets dummy credentials and a base URL under `.test`, and no other setting. A counting server
that shares no code with the check judges each verdict. These need the `clients` dependency group.
"""

import asyncio
import json
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import trustme

from recovery_evidence.testing import check_http
from tests.support.checks import failure_of, on_one_line
from tests.support.fault_server import HOST
from tests.support.sdks import KEY, aws_session, offline

pytestmark = [
    pytest.mark.large,
    pytest.mark.filterwarnings("ignore:check_http.*no timeout"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning"),
]

NAME = "api.provider.test"
URL = f"https://{NAME}"


@pytest.fixture(autouse=True)
def no_credentials_or_telemetry():
    with offline(), mock.patch.dict(os.environ, NO_GCE_CHECK="true"):
        yield


def google_task(name):
    discovery = pytest.importorskip("googleapiclient.discovery")
    from google.auth.credentials import AnonymousCredentials

    options = {"credentials": AnonymousCredentials(), "client_options": {"api_endpoint": URL}}
    with discovery.build("tasks", "v1", **options) as tasks:
        tasks.tasks().insert(tasklist="orders", body={"title": name}).execute()


def github_issue(name):
    github = pytest.importorskip("github")
    with github.Github(base_url=URL, auth=github.Auth.Token(KEY), lazy=True) as client:
        client.get_repo("shop/orders").create_issue(name)


def azure_blob(name):
    blob = pytest.importorskip("azure.storage.blob")
    return blob.BlobClient(URL, "orders", name, credential=f"sig={KEY}")


def azure_append(name):
    with azure_blob(name) as blob:
        blob.append_block(b"17")


def azure_upload(name):
    with azure_blob(name) as blob:
        blob.upload_blob(b"17", overwrite=True)


def azure_message(name):
    queue = pytest.importorskip("azure.storage.queue")
    with queue.QueueClient(URL, "orders", credential=f"sig={KEY}") as client:
        client.send_message(name)


def square_refund(name):
    client = pytest.importorskip("square").Square(base_url=URL, token=KEY)
    money = {"amount": 17, "currency": "USD"}
    client.refunds.refund_payment(idempotency_key=name, amount_money=money, payment_id="17")


def salesforce_contact(name):
    client = pytest.importorskip("simple_salesforce").Salesforce(instance=NAME, session_id=KEY)
    with client.session:
        client.Contact.create({"LastName": name})


def twilio_message(name):
    client = pytest.importorskip("twilio.rest").Client("AC17", KEY)
    client.api.base_url = URL
    client.messages.create(to="+15005550006", from_="+15005550006", body=name)


def openai_response(name):
    import openai

    with openai.OpenAI(base_url=URL) as client:
        client.responses.create(model="a-model", input=name)


def anthropic_message(name):
    import anthropic

    async def send():
        async with anthropic.AsyncAnthropic(base_url=URL) as client:
            messages = [{"role": "user", "content": name}]
            await client.messages.create(model="a-model", max_tokens=9, messages=messages)

    asyncio.run(send())


def stripe_refund(name, **options):
    import stripe

    with mock.patch.object(stripe, "api_base", URL):
        stripe.Refund.create(charge=name, api_key=KEY, **options)


def sqs_message(name):
    with closing(aws_session().client("sqs", endpoint_url=URL)) as sqs:
        sqs.send_message(QueueUrl="orders", MessageBody=name)


def slack_message(name):
    from slack_sdk import WebClient

    WebClient(KEY, URL).chat_postMessage(channel="C17", text=name)


def in_stripes_header(request):
    return request.headers.get("Idempotency-Key")


def in_squares_body(request):
    return json.loads(request.body)["idempotency_key"]


JSON = 200, b'{"ok": true, "id": "17"}', {"Content-Type": "application/json"}
CREATED = 201, b"", {}
QUEUED = (
    201,
    b"<QueueMessagesList><QueueMessage><MessageId>17</MessageId></QueueMessage></QueueMessagesList>",
    {"Content-Type": "application/xml"},
)


class Client(NamedTuple):
    send: Callable
    duplicates: bool
    answer: tuple = JSON
    key_of: Callable | None = None  # where the real provider looks for a key
    overwrites: bool = False


CLIENTS = [
    Client(google_task, duplicates=True),
    Client(github_issue, duplicates=True),
    Client(azure_append, duplicates=True, answer=CREATED),
    Client(azure_upload, duplicates=False, answer=CREATED, overwrites=True),
    Client(azure_message, duplicates=True, answer=QUEUED),
    Client(square_refund, duplicates=False, key_of=in_squares_body),
    Client(salesforce_contact, duplicates=False),
    Client(twilio_message, duplicates=False),
    Client(openai_response, duplicates=True),
    Client(anthropic_message, duplicates=True),
    Client(stripe_refund, duplicates=False, key_of=in_stripes_header),
    Client(sqs_message, duplicates=True),
    Client(slack_message, duplicates=True),
]


class Counting(BaseHTTPRequestHandler):
    """Acts on every request, and spoils its first answer."""

    def do_POST(self):
        server, client = self.server, self.server.client
        body = self.rfile.read(int(self.headers["Content-Length"]))
        key = client.key_of and client.key_of(SimpleNamespace(headers=self.headers, body=body))
        server.effects.add(key or ((self.path, body) if client.overwrites else object()))
        fault, server.fault = server.fault, None
        status, answer, headers = client.answer
        if fault == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.request.detach())
        elif fault != "close":
            if fault is not None:
                status, answer, headers = fault, b"{}", {"Retry-After": "1"}
            self.send_response(status)
            for header in {**headers, "Content-Length": len(answer)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


def effects_by_fault(client):
    """How often the counting server acts on one call, with no fault and after each of its own."""
    connect, look_up = socket.socket.connect, socket.getaddrinfo
    wrap_socket, wrap_bio = ssl.SSLContext.wrap_socket, ssl.SSLContext.wrap_bio
    trusting, serving = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    authority, counts = trustme.CA(), {}
    authority.issue_cert(NAME).configure_cert(serving)
    authority.configure_trust(trusting)
    with ThreadingHTTPServer((HOST, 0), Counting) as server:
        server.client = client
        server.socket = serving.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def wrap_client(context, *arguments, **options):
            is_server = options.get("server_side")
            return wrap_socket(context if is_server else trusting, *arguments, **options)

        with (
            mock.patch("socket.getaddrinfo", lambda _, *a, **k: look_up(HOST, *a, **k)),
            mock.patch("socket.socket.connect", lambda s, _: connect(s, server.server_address)),
            mock.patch("ssl.SSLContext.wrap_socket", wrap_client),
            mock.patch("ssl.SSLContext.wrap_bio", lambda _, *a, **k: wrap_bio(trusting, *a, **k)),
            mock.patch("time.sleep"),
            mock.patch("anyio.sleep"),
        ):
            try:
                for fault in (None, "reset", "close", 500, 502, 503, 504):
                    server.fault, server.effects = fault, set()
                    with suppress(Exception if fault else ()):
                        client.send("order-17")
                    counts[fault] = len(server.effects)
            finally:
                server.shutdown()
    return counts


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client.send.__name__)
def test_the_verdict_on_a_published_client_is_that_of_a_counting_server(client):
    counts = effects_by_fault(client)
    assert counts[None] == min(counts.values()) == 1
    assert (max(counts.values()) > 1) == client.duplicates, counts

    arguments = lambda service: client.send(service.name), lambda request: client.answer
    options = {"hosts": [NAME], "idempotency_key": client.key_of}
    if client.overwrites:
        options["repeatable"] = lambda request: True
    if client.duplicates:
        text = failure_of(check_http, *arguments, **options)
        assert "was committed twice" in text
        for fault, count in counts.items():
            if fault not in (None, 503):  # this server's 503 has Retry-After
                assert (f": {fault} after the commit" in text) == (count > 1), (fault, text)
    else:
        assert check_http(*arguments, **options).cases >= 14


def test_stripe_repeats_a_redelivered_job_unless_the_key_comes_from_the_job():
    def check(run):
        options = {"hosts": [NAME], "idempotency_key": "Idempotency-Key", "crashes": True}
        only = "POST /v1/refunds: kill after the commit"
        return check_http(run, lambda request: JSON, only=only, **options)

    text = failure_of(check, lambda service: stripe_refund(service.name))
    assert "the Idempotency-Key header changed" in on_one_line(text)
    assert check(lambda s: stripe_refund(s.name, idempotency_key=s.name)).finished == 1
