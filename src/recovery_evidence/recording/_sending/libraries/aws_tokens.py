"""Which of AWS's idempotency tokens really make a resend safe.

botocore flags a parameter as a token so that it gets filled with a random value. Some of those are
no tokens at all, such as a session's id, and the service's own model says of others that they do
nothing. So we read the model, which also covers operations that are newer than this library.
"""

import re
from typing import Any

_TOKEN_NAME = re.compile("token|requestid|operationid|callerreference", re.IGNORECASE)
_DISCLAIMER = re.compile(
    r"\bnot (currently |yet )?(used|stored|supported|honored|enforced|implemented)\b|\bunused\b"
    r"|\bno effect\b|\breserved for\b|\bdeprecated\b|\bno longer used\b"
    r"|\b(not|n't) (use|store) (this|the) (value|token|parameter|field)\b"
    r"|\b(value|token|parameter|field) is (currently )?ignored\b",
    re.IGNORECASE,
)


def is_trusted_token(operation: Any, name: str) -> bool:
    """`operation` is botocore's model of an API operation, and `name` a member that it flags."""
    text = operation.input_shape.members[name].documentation
    if not text and not operation.documentation:
        return False  # some builds strip the models' text, and a disclaimer would go with it
    return _TOKEN_NAME.search(name) is not None and _DISCLAIMER.search(text) is None
