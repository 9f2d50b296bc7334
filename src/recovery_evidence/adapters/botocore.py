"""Hooks for one client of boto3 or botocore. Needs the `botocore` extra."""

import inspect
from collections.abc import Callable

from .._util.extras import needs_extra
from ..recording._internal import Rules
from ._http import HttpWatcher, watch_client, wrong_client

with needs_extra("botocore"):
    from botocore.client import BaseClient

__all__ = ["watch"]


def watch(
    client: object,
    harmless: Callable[[str], bool] | None = None,
    not_processed: Callable[[str], bool] | None = None,
    *,
    repeatable: Callable[[str], bool] | None = None,
    stop_on_doubt: bool = True,
) -> HttpWatcher:
    """Give one client hooks of its own, and stop it from sending outside an attempt.

    An attempt sees the client without this. Once it is watched, a request that is not `harmless`
    raises `AttemptSealedError`, unsent, unless it is made in an attempt or in `find` or `void`.
    The hooks mean what those of `http_rules` mean, and take their place for this client.

    botocore may retry a call that never left or was throttled, a read, and a call with an
    idempotency token that the service's model vouches for. Any other resend is refused, unless it
    is `repeatable`. Fetching credentials is no part of the attempt. A stub, or a `before-call` or
    `before-send` handler of yours, marks before it connects. So does a transfer that boto3 gives to
    awscrt, which does not use this client or its hooks. A failure that boto3 returns in a field,
    such as `Failed`, `UnprocessedItems` or `FunctionError`, is yours to check.

    Args:
        client: A sync client of boto3 or botocore. For a resource, give its `meta.client`.
        harmless: It gets the operation's name, and says whether that changes nothing that matters.
        not_processed: It gets the error code, and says whether that means that nothing happened.
        repeatable: It gets the operation's name, and says whether that may be sent twice.
        stop_on_doubt: Whether a write in doubt stops every other write, or only the same one.

    Returns:
        A watcher that makes the promise of `watched_clients`. Watching again gives the same one.

    Raises:
        TypeError: The client is of another kind, or an option has the wrong type.
        ValueError: The client is already watched with other options.
        RuntimeError: This version of the library lacks a method that we wrap.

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
    rules = Rules(
        harmless=harmless,
        not_processed=not_processed,
        repeatable=repeatable,
        stop_on_doubt=stop_on_doubt,
    )
    return watch_client(client._endpoint, rules, "botocore")
