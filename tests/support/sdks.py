"""Real SDKs behind one face. Each keeps its default retries, and only ever gets a loopback URL.

Watched, each is set up as docs/sdks.md says. Import and use them only under `offline`.
"""

import asyncio
import io
import os
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import manual
from tests.support.fault_server import authority, client_tls

KEY = "dummy"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "OPENAI_API_KEY": KEY,
    "ANTHROPIC_API_KEY": KEY,
}


@contextmanager
def offline():
    """Dummy credentials, and none of this machine's proxies or SDK settings."""
    theirs = ("AWS_", "OPENAI_", "ANTHROPIC_", "STRIPE_", "SLACK_", "OTEL_", "SENTRY_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(theirs) and not name.lower().endswith("_proxy")
    }
    with mock.patch.dict(os.environ, kept | ENVIRONMENT, clear=True):
        import stripe

        with mock.patch.object(stripe, "enable_telemetry", False):
            yield


@contextmanager
def back_off(seconds):
    """Every SDK tries as often as ever, but waits only about this long in between."""
    slack = "slack_sdk.http_retry.builtin_interval_calculators.BackoffRetryIntervalCalculator"
    with (
        mock.patch("openai._base_client.INITIAL_RETRY_DELAY", seconds),
        mock.patch("anthropic._base_client.INITIAL_RETRY_DELAY", seconds),
        mock.patch("stripe._http_client.HTTPClient.INITIAL_DELAY", seconds),
        mock.patch(f"{slack}.calculate_sleep_duration", return_value=seconds),
        mock.patch("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: time.sleep(seconds))),
    ):
        yield


def quick_checks():
    """`check_http` stays silent only for a moment, so that clients can keep their long timeouts."""
    return mock.patch("recovery_evidence._bounds.MAX_SILENCE_SECONDS", 0.05)


class Sdk(ExitStack):
    """`connect` makes the client, and gives what is watched. `send` makes one call that acts."""

    watcher = watched_clients

    def __init__(self, url, *, watched=True, timeout=30):
        super().__init__()
        self.url, self.timeout, self.watched = url, timeout, watched
        self.start()

    def start(self):
        self.watch(self.connect())

    def watch(self, client):
        if self.watched:
            adapter = import_module(f"recovery_evidence.adapters.{self.adapter}")
            self.own_watcher = adapter.watch(client)

    def gate(self, operation):
        return operation.attempt(self.watcher) if self.watched else nullcontext()

    def call(self, operation):
        with self.gate(operation):
            self.send()

    def ca_file(self):
        return self.enter_context(authority().cert_pem.tempfile())


class AsyncSdk(Sdk):
    def start(self):
        self.run = self.enter_context(asyncio.Runner()).run
        client = self.run(self.connect())
        self.callback(lambda: self.run(client.__aexit__(None, None, None)))
        self.watch(client)

    def call(self, operation):
        async def call():
            async with self.gate(operation):
                await self.send()

        self.run(call())

    def aiohttp_session(self):
        import aiohttp

        connector = aiohttp.TCPConnector(ssl=client_tls())
        return aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(self.timeout)
        )


class OpenAi(Sdk):
    adapter = "httpx"

    def connect(self):
        import openai

        http = self.enter_context(openai.DefaultHttpxClient(verify=client_tls()))
        self.client = openai.OpenAI(base_url=self.url, http_client=http, timeout=self.timeout)
        return http

    def send(self):
        return self.client.responses.create(model="a-model", input="Hello")


class AsyncOpenAi(AsyncSdk, OpenAi):
    async def connect(self):
        import openai

        http = openai.DefaultAsyncHttpxClient(verify=client_tls())
        self.client = openai.AsyncOpenAI(base_url=self.url, http_client=http, timeout=self.timeout)
        return http


class Anthropic(Sdk):
    adapter = "httpx"

    def connect(self):
        import anthropic

        http = self.enter_context(anthropic.DefaultHttpxClient(verify=client_tls()))
        self.client = anthropic.Anthropic(base_url=self.url, http_client=http, timeout=self.timeout)
        return http

    def send(self):
        messages = [{"role": "user", "content": "Hello"}]
        return self.client.messages.create(model="a-model", max_tokens=9, messages=messages)


class AsyncAnthropic(AsyncSdk, Anthropic):
    async def connect(self):
        import anthropic

        http = anthropic.DefaultAsyncHttpxClient(verify=client_tls())
        self.client = anthropic.AsyncAnthropic(
            base_url=self.url, http_client=http, timeout=self.timeout
        )
        return http


class Stripe(Sdk):
    adapter = "requests"
    options = None

    def connect(self):
        import requests
        import stripe

        session = self.enter_context(requests.Session())
        self.enter_context(mock.patch.object(stripe, "ca_bundle_path", self.ca_file()))
        http = stripe.RequestsClient(session=session, timeout=self.timeout)
        self.client = stripe.StripeClient(KEY, base_addresses={"api": self.url}, http_client=http)
        return session

    def send(self):
        self.client.v1.refunds.create({"charge": "ch_17"}, self.options)


class AsyncStripe(AsyncSdk, Stripe):
    adapter = "aiohttp"

    async def connect(self):
        import stripe

        session = self.aiohttp_session()
        http = stripe.AIOHTTPClient(session=session, timeout=session.timeout)
        self.client = stripe.StripeClient(KEY, base_addresses={"api": self.url}, http_client=http)
        return session

    def send(self):
        return self.client.v1.refunds.create_async({"charge": "ch_17"}, self.options)


class Slack(Sdk):
    """It sends through urllib, which has no adapter."""

    def start(self):
        from slack_sdk import WebClient

        options = {"retry_handlers": []} if self.watched else {}
        self.client = WebClient(KEY, self.url, self.timeout, ssl=client_tls(), **options)
        self.watcher = manual

    def call(self, operation):
        with self.gate(operation) as attempt:
            if self.watched:
                self.client.auth_test()
                attempt.begin_effect()
            self.client.chat_postMessage(channel="C17", text="Shipped")


class AsyncSlack(AsyncSdk):
    adapter = "aiohttp"

    async def connect(self):
        from slack_sdk.web.async_client import AsyncWebClient

        session = self.aiohttp_session()
        self.client = AsyncWebClient(KEY, self.url, session=session, ssl=client_tls())
        return session

    def send(self):
        return self.client.chat_postMessage(channel="C17", text="Shipped")


@cache
def aws_session():
    """One for all, as it keeps the service models that it has loaded."""
    import boto3

    return boto3.Session()


def aws_client(stack, service, url, *, timeout=30, **config):
    from botocore.config import Config

    ca_file = stack.enter_context(authority().cert_pem.tempfile())
    config = Config(connect_timeout=timeout, read_timeout=timeout, **config)
    client = aws_session().client(service, endpoint_url=url, verify=ca_file, config=config)
    stack.callback(client.close)
    return client


AWS_CALLS = {
    "sqs": lambda client: client.send_message(QueueUrl="orders", MessageBody="17"),
    "lambda": lambda client: client.invoke(FunctionName="ship")["Payload"].read(),
    "dynamodb": lambda client: client.put_item(TableName="orders", Item={"id": {"N": "17"}}),
    "s3": lambda client: client.put_object(Bucket="orders", Key="17", Body=io.BytesIO(b"17")),
}


class Aws(Sdk):
    adapter = "botocore"

    def __init__(self, service, url, **options):
        self.service = service
        super().__init__(url, **options)

    def connect(self):
        self.client = aws_client(self, self.service, self.url, timeout=self.timeout)
        return self.client

    def send(self):
        AWS_CALLS[self.service](self.client)


SDKS = {
    "openai": OpenAi,
    "openai, async": AsyncOpenAi,
    "anthropic": Anthropic,
    "anthropic, async": AsyncAnthropic,
    "stripe": Stripe,
    "stripe, async": AsyncStripe,
    "Slack": Slack,
    "Slack, async": AsyncSlack,
    **{f"boto3, {service}": partial(Aws, service) for service in AWS_CALLS},
}
