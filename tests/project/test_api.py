"""The public names and signatures, pinned. A line in the golden file is a promise."""

import enum
import importlib
import inspect
import re

import attrs
import pytest

from recovery_evidence.adapters.playwright import _watcher
from tests.support import GOLDEN, ROOT, python

ADAPTERS = ("httpx", "requests", "aiohttp", "playwright", "process")
LAYERS = ("", ".wire", ".recording", ".testing", *(f".adapters.{name}" for name in ADAPTERS))
MODULES = [importlib.import_module(f"recovery_evidence{layer}") for layer in LAYERS]
MADE_ONLY_BY_US = ("Attempt", "Mark", "Operation")


def signature(function):
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    if issubclass(value, BaseException):
        yield f"{name} is a {value.__base__.__name__}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif value.__name__ not in MADE_ONLY_BY_US:
        yield name + signature(value)
    fields = attrs.fields_dict(value) if attrs.has(value) else {}
    for cls in value.__mro__:
        if cls.__module__.startswith("recovery_evidence"):
            for key, member in vars(cls).items():
                if key.startswith("_") or key in fields or isinstance(member, enum.Enum):
                    continue
                if isinstance(member, property):
                    yield f"{name}.{key}"
                elif callable(getattr(value, key)) and not issubclass(value, enum.Enum):
                    yield f"{name}.{key}{signature(getattr(value, key))}"


def public_api():
    lines = {"playwright watcher.context" + signature(_watcher.SyncWatcher.context)}
    for module in MODULES:
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    return lines


def test_the_public_api_is_as_pinned():
    pinned = set((GOLDEN / "api.txt").read_text().splitlines())
    assert not pinned - public_api(), "these break released programs"
    assert not public_api() - pinned, "new names are for good: pin them if they are meant"


def test_the_reference_names_everything():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert {name for module in MODULES for name in module.__all__} <= words


def test_importing_the_package_loads_the_domain_alone():
    code = "import sys, recovery_evidence; print(*sys.modules)"
    loaded = python("-c", code, check=True).stdout.split()
    others = re.compile(r"recovery_evidence\.[a-z]|cattr|hypothesis|sqlite3|asyncio|httpx")
    assert list(filter(others.match, loaded)) == []


@pytest.mark.parametrize(
    ("layer", "library", "extra"),
    [
        ("testing", "hypothesis", "testing"),
        *[(f"adapters.{name}", name, name) for name in ADAPTERS[:4]],
    ],
)
def test_a_missing_extra_is_named(layer, library, extra):
    code = f"""
import sys
sys.modules[{library!r}] = None
try:
    import recovery_evidence.{layer}
except ImportError as error:
    print(error)"""
    assert f"recovery-evidence[{extra}]" in python("-c", code).stdout
