"""What the caller has promised about requests, for one client or for one attempt."""

from collections.abc import Callable
from typing import Any, Literal

import attrs

from ..._util.checks import check_type, wrong_type

Hook = Callable[[Any], bool]
HookName = Literal["harmless", "not_processed", "repeatable"]

_OF_CLIENT = "_recovery_evidence_rules"


@attrs.frozen(kw_only=True)
class Rules:
    harmless: Hook | None = None
    not_processed: Hook | None = None
    repeatable: Hook | None = None
    stop_on_doubt: bool = True

    def __attrs_post_init__(self) -> None:
        for name in ("harmless", "not_processed", "repeatable"):
            hook = getattr(self, name)
            if hook is not None and not callable(hook):
                wrong_type(name, hook, "a function")
        check_type("stop_on_doubt", self.stop_on_doubt, bool)

    def ask(self, name: HookName, subject: object) -> bool:
        answer = getattr(self, name)(subject)
        if type(answer) is not bool:  # a coroutine or a stray object must not pass for a promise
            raise TypeError(f"{name}: expected it to answer a bool, got {type(answer).__name__}")
        return answer


def rules_of(client: object) -> Rules | None:
    """None for a client that was never given to `watch`."""
    rules: Rules | None = vars(client).get(_OF_CLIENT)
    return rules


def set_rules(client: object, rules: Rules) -> None:
    vars(client)[_OF_CLIENT] = rules
