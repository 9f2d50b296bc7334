"""Real SDKs behind one face, as they come. Each only ever gets a loopback URL.

Import and use them only under `offline`.
"""

import asyncio
import contextvars
import io
import os
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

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


class Sdk(ExitStack):
    """`connect` makes the client, and `send` makes one call that acts."""

    def __init__(self, url, *, timeout=30):
        super().__init__()
        self.url, self.timeout = url, timeout
        self.ca_file = self.enter_context(authority().cert_pem.tempfile())
        with mock.patch.dict(os.environ, SSL_CERT_FILE=self.ca_file):
            self.client = self.connect()

    def call(self):
        self.send()


class AsyncSdk(Sdk):
    def __init__(self, url, **options):
        super().__init__(url, **options)
        self.runner = self.enter_context(asyncio.Runner())
        self.callback(lambda: self.runner.run(self.aclose()))

    def call(self):
        self.runner.run(self.send(), context=contextvars.copy_context())

    async def aclose(self):
        await self.client.close()


class OpenAi(Sdk):
    def connect(self):
        import openai

        return self.enter_context(openai.OpenAI(base_url=self.url, timeout=self.timeout))

    def send(self):
        return self.client.responses.create(model="a-model", input="Hello")


class AsyncOpenAi(AsyncSdk, OpenAi):
    def connect(self):
        import openai

        return openai.AsyncOpenAI(base_url=self.url, timeout=self.timeout)


class Anthropic(Sdk):
    def connect(self):
        import anthropic

        return self.enter_context(anthropic.Anthropic(base_url=self.url, timeout=self.timeout))

    def send(self):
        messages = [{"role": "user", "content": "Hello"}]
        return self.client.messages.create(model="a-model", max_tokens=9, messages=messages)


class AsyncAnthropic(AsyncSdk, Anthropic):
    def connect(self):
        import anthropic

        return anthropic.AsyncAnthropic(base_url=self.url, timeout=self.timeout)


class Stripe(Sdk):
    options = None

    def connect(self):
        """It makes stripe's default HTTP clients here, as nothing else sets their timeout."""
        import stripe

        self.enter_context(mock.patch.object(stripe, "ca_bundle_path", self.ca_file))
        for_async = stripe.HTTPXClient(timeout=self.timeout)
        self.http = stripe.RequestsClient(timeout=self.timeout, async_fallback_client=for_async)
        self.callback(self.http.close)
        return stripe.StripeClient(KEY, base_addresses={"api": self.url}, http_client=self.http)

    def send(self):
        self.client.v1.refunds.create({"charge": "ch_17"}, self.options)


class AsyncStripe(AsyncSdk, Stripe):
    def send(self):
        return self.client.v1.refunds.create_async({"charge": "ch_17"}, self.options)

    async def aclose(self):
        await self.http.close_async()


class Slack(Sdk):
    def connect(self):
        from slack_sdk import WebClient

        return WebClient(KEY, self.url, self.timeout, ssl=client_tls())

    def send(self):
        return self.client.chat_postMessage(channel="C17", text="Shipped")


class AsyncSlack(AsyncSdk, Slack):
    def connect(self):
        from slack_sdk.web.async_client import AsyncWebClient

        return AsyncWebClient(KEY, self.url, self.timeout, ssl=client_tls())

    async def aclose(self):
        """It makes a session for each call."""


class Elasticsearch(Sdk):
    def connect(self):
        import elasticsearch

        return self.enter_context(elasticsearch.Elasticsearch(self.url, **self.options()))

    def options(self):
        trust = {"ssl_context": client_tls()} if self.url.startswith("https") else {}
        return {"request_timeout": self.timeout, **trust}

    def send(self):
        return self.client.index(index="orders", document={"id": 17})


class AsyncElasticsearch(AsyncSdk, Elasticsearch):
    def connect(self):
        import elasticsearch

        return elasticsearch.AsyncElasticsearch(self.url, **self.options())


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
    def __init__(self, service, url, **options):
        self.service = service
        super().__init__(url, **options)

    def connect(self):
        return aws_client(self, self.service, self.url, timeout=self.timeout)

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
    "elasticsearch": Elasticsearch,
    "elasticsearch, async": AsyncElasticsearch,
    **{f"boto3, {service}": partial(Aws, service) for service in AWS_CALLS},
}
