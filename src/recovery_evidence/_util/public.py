"""Makes public classes report the module that users import them from."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Call with a package's `globals()`. Tracebacks and pickles then hold no private path."""
    package = namespace["__name__"]
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, type) and value.__module__.startswith(f"{package}._"):
            value.__module__ = package
