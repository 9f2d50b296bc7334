"""A token excuses a resend only if AWS's own model says that it is one."""

import re
from contextlib import suppress

import pytest
from botocore.loaders import Loader
from botocore.model import ServiceModel

from recovery_evidence.adapters.botocore import watch
from recovery_evidence.recording._sending.libraries.aws_tokens import is_trusted_token
from tests.support.journals import QUARANTINED
from tests.support.providers import Provider
from tests.support.sdks import aws_client

# Services whose flagged members all do nothing, and then single operations.
UNTRUSTED = {
    "b2bi",
    "evs",
    "appmonetization.PutThirdPartyCost",
    "athena.DeleteNamedQuery",
    "athena.StopQueryExecution",
    "bedrock-agentcore.GetAgentCard",
    "bedrock-agentcore.InvokeAgentRuntime",
    "bedrock-agentcore.InvokeAgentRuntimeCommand",
    "chime-sdk-messaging.ChannelFlowCallback",
    "cloudwatchomni.PutIntelligenceConfiguration",
    "elementalinference.AssociateFeed",
    "elementalinference.DisassociateFeed",
    "partnercentral-marketing.UpdateCampaign",
    "timestream-query.ExecuteScheduledQuery",
}

# A wider net than the adapter's own, and the harmless phrases that it is known to catch.
SUSPICIOUS = re.compile(
    r"no effect|unused|reserved|future|ignore|deprecat|no longer|placeholder|compatib"
    r"|(not|n't|never) (\w+ )?(use|support|enforc|honor|implement|store|make|guarant|dedup|prev)",
    re.IGNORECASE,
)
HARMLESS = re.compile(
    r"ignores (the|this|any) (\w+ )?(request|call|operation)s?|request is ignored|future uses of"
    r"|will be ignored by the server|scope no longer exists|doesn't make the change again",
    re.IGNORECASE,
)

CALLS = {
    "bedrock-agentcore": ("invoke_agent_runtime", {"agentRuntimeArn": "a", "payload": b"17"}),
    "timestream-query": ("execute_scheduled_query", {"ScheduledQueryArn": "a"}),
    "evs": ("create_environment_host", {"environmentId": "env-17"}),
    "b2bi": ("start_transformer_job", {"transformerId": "17"}),
    "ec2": ("run_instances", {"MinCount": 1, "MaxCount": 1}),
    "dynamodb": ("transact_write_items", {"TransactItems": []}),
}


@pytest.mark.parametrize("service", CALLS)
def test_botocore_resends_a_call_only_with_a_token_that_its_service_honours(
    service, stack, journal
):
    server = stack.enter_context(Provider("commit, reset"))
    if service not in Loader().list_available_services("service-2"):
        pytest.skip(f"the installed botocore is older than {service}")
    client = aws_client(
        stack, service, server.url, parameter_validation=False, inject_host_prefix=False
    )
    method, parameters = CALLS[service]

    @journal.once(lambda: "call", watch(client))
    def call() -> None:
        getattr(client, method)(**parameters)

    with suppress(Exception):
        call()
    if service in ("ec2", "dynamodb"):
        assert len(server.heads) == 2
    else:
        assert (len(server.heads), journal.operation("call").state) == (1, QUARANTINED)


def test_a_token_is_not_trusted_if_the_models_text_was_stripped():
    from botocore.model import ServiceModel

    token = {"shape": "Text", "idempotencyToken": True}
    shapes = {"In": {"type": "structure", "members": {"token": token}}, "Text": {"type": "string"}}
    operations = {
        "Stripped": {"input": {"shape": "In"}},
        "Whole": {"input": {"shape": "In"}, "documentation": "Makes a thing."},
    }
    model = ServiceModel({"metadata": {}, "shapes": shapes, "operations": operations})
    trusted = [is_trusted_token(model.operation_model(name), "token") for name in operations]
    assert trusted == [False, True]


@pytest.mark.large
def test_every_token_in_the_installed_models_is_trusted_or_known_to_do_nothing():
    """If this fails after an upgrade of botocore, read the text that it shows, and list it."""
    loader, surprises, count = Loader(), [], 0
    for service in loader.list_available_services("service-2"):
        model = ServiceModel(loader.load_service_model(service, "service-2"))
        for operation in map(model.operation_model, model.operation_names):
            for name in operation.idempotent_members:
                count += 1
                text = operation.input_shape.members[name].documentation
                is_listed = bool(UNTRUSTED & {service, f"{service}.{operation.name}"})
                is_suspicious = SUSPICIOUS.search(HARMLESS.sub("", text)) is not None
                if is_trusted_token(operation, name) is is_listed or is_suspicious > is_listed:
                    surprises.append((service, operation.name, name, text))
        # The loader keeps every model that it has read, and together they are large.
        loader._cache = {key: kept for key, kept in loader._cache.items() if "list" in key[0]}
    assert count > 1000
    assert surprises == []
