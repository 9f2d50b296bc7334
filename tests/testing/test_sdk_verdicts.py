"""The verdicts in docs/sdks.md: real SDKs, unwatched and with their default retries.

Only their timeouts and the pauses between their tries are shortened.
"""

from contextlib import closing
from unittest import mock

import pytest

from recovery_evidence.testing import Report, check_http
from tests.support.checks import failed_cases, failure_of, on_one_line
from tests.support.sdks import KEY, aws_session, back_off, offline
from tests.testing.corpus import AFTER, LATE, RESET, SILENCE, STATUS_AFTER, on

pytestmark = pytest.mark.large

STRIPES_KEY = {"idempotency_key": "Idempotency-Key"}


@pytest.fixture(autouse=True)
def no_network_and_no_pauses():
    with offline(), back_off(0):
        yield


def provider(request):
    return {"ok": True, "id": "17"}


def openai_response(service, timeout):
    import openai

    with openai.OpenAI(base_url=service.url, timeout=timeout) as client:
        client.responses.create(model="a-model", input=service.name)


def anthropic_message(service, timeout):
    import anthropic

    messages = [{"role": "user", "content": service.name}]
    with anthropic.Anthropic(base_url=service.url, timeout=timeout) as client:
        client.messages.create(model="a-model", max_tokens=9, messages=messages)


def aws(name, service, timeout):
    from botocore.config import Config

    config = Config(read_timeout=timeout)
    return closing(aws_session().client(name, endpoint_url=service.url, config=config))


def sqs_message(service, timeout):
    with aws("sqs", service, timeout) as sqs:
        sqs.send_message(QueueUrl="orders", MessageBody=service.name)


def s3_object(service, timeout):
    with aws("s3", service, timeout) as s3:
        s3.put_object(Bucket="orders", Key=service.name, Body=b"17")


def slack_message(service, timeout):
    from slack_sdk import WebClient

    WebClient(KEY, service.url, timeout).chat_postMessage(channel="C17", text=service.name)


def stripe_refund(service, timeout, **options):
    import requests
    import stripe

    with requests.Session() as session:
        http = stripe.RequestsClient(session=session, timeout=timeout)
        with mock.patch.multiple(stripe, api_base=service.url, default_http_client=http):
            stripe.Refund.create(charge=service.name, api_key=KEY, **options)


def stripe_client_refund(service, timeout):
    import requests
    import stripe

    with requests.Session() as session:
        http = stripe.RequestsClient(session=session, timeout=timeout)
        client = stripe.StripeClient(KEY, base_addresses={"api": service.url}, http_client=http)
        client.v1.refunds.create({"charge": service.name})


@pytest.mark.parametrize(
    ("send", "fails"),
    [
        (openai_response, on("POST /responses", *AFTER, LATE)),
        (anthropic_message, on("POST /v1/messages", *AFTER, LATE)),
        (sqs_message, on("POST /", *AFTER, LATE)),
        (slack_message, on("POST /chat.postMessage", RESET)),
    ],
    ids=["openai", "anthropic", "boto3", "Slack"],
)
def test_an_sdk_on_its_defaults_repeats_a_committed_write(send, fails, timeout):
    text = failure_of(check_http, lambda service: send(service, timeout()), provider)
    assert failed_cases(text) == fails, text
    assert "was committed twice" in text


def test_boto3_on_its_defaults_passes_for_an_s3_put(timeout):
    report = check_http(lambda service: s3_object(service, timeout()), lambda request: (204, None))
    assert report.finished >= report.cases - 1


def test_stripe_on_its_defaults_passes_only_because_of_its_key(timeout):
    def run(service):
        stripe_refund(service, timeout())

    assert check_http(run, provider, **STRIPES_KEY).finished >= 9
    text = failure_of(check_http, run, provider)
    assert failed_cases(text) >= on("POST /v1/refunds", RESET, SILENCE, *STATUS_AFTER), text
    assert 'pass idempotency_key="Idempotency-Key"' in on_one_line(text)


def test_a_stripe_client_on_its_defaults_passes_because_it_never_retries(timeout):
    report = check_http(lambda service: stripe_client_refund(service, timeout()), provider)
    assert report == Report(cases=12, finished=0)


def test_stripe_repeats_a_redelivered_job_unless_the_key_comes_from_the_job(timeout):
    options = STRIPES_KEY | {"crashes": True}
    text = failure_of(
        check_http, lambda s: stripe_refund(s, timeout()), provider, only="no fault", **options
    )
    assert "the Idempotency-Key header changed" in on_one_line(text)
    report = check_http(
        lambda s: stripe_refund(s, timeout(), idempotency_key=s.name), provider, **options
    )
    assert report == Report(cases=15, finished=15)
