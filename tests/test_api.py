"""The public names and signatures, pinned. A line in `api.txt` is a promise."""

import enum
import importlib
import inspect
import pkgutil
import re

import attrs
import pytest

from recovery_evidence import adapters
from recovery_evidence.adapters.playwright import SyncWatcher
from tests.support import ROOT, python

ADAPTERS = [each.name for each in pkgutil.iter_modules(adapters.__path__) if each.name[0] != "_"]
LAYERS = ("", ".wire", ".recording", ".testing", ".adapters", *(f".adapters.{a}" for a in ADAPTERS))
MADE_ONLY_BY_US = re.compile(r"Attempt|Mark|Operation|Gate|Journal|\w+Watcher")
PINNED = (ROOT / "tests" / "api.txt").read_text().splitlines()


def load(layer):
    """The engines' adapters are checked only where their libraries are installed."""
    library = {".adapters.celery": "celery", ".adapters.temporal": "temporalio"}.get(layer)
    if library:
        pytest.importorskip(library)
    return importlib.import_module(f"recovery_evidence{layer}")


def signature(function):
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    if issubclass(value, BaseException):
        yield f"{name} is a {value.__base__.__name__}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif MADE_ONLY_BY_US.fullmatch(value.__name__):
        yield name
    else:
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


def public_api(module):
    """Each public name's line, by that name."""
    lines = [
        line
        for name in module.__all__
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]
    return {name_in(line): line for line in lines}


def name_in(line):
    return re.match(r"[\w.]+", line)[0]


def parameters(line):
    """Those that may be positional, in order, and the rest."""
    listed = line.partition("(")[2].removesuffix(")").split(", ")
    star = next((i for i, each in enumerate(listed) if each.startswith("*")), len(listed))
    return list(filter(None, listed[:star])), set(listed[star:]) - {"*"}


def keeps(line, pinned):
    """Whether every call that the pinned line allows still means the same."""
    if "(" not in pinned or "(" not in line:
        return line == pinned
    (ordered, named), (old_ordered, old_named) = parameters(line), parameters(pinned)
    appended = ordered[len(old_ordered) :]
    if appended and any(re.match(r"\*\w", each) for each in old_named):
        return False  # it would take the first of *args
    optional = all("=" in each or "*" in each for each in (*appended, *named - old_named))
    return ordered[: len(old_ordered)] == old_ordered and old_named <= named and optional


@pytest.mark.parametrize(
    ("pinned", "line", "kept"),
    [
        ("f(a, b=1, *, c)", "f(a, b=1, d=2, *, e=3, c)", True),
        ("f()", "f(*, a=None)", True),
        ("f(*a, b=1)", "f(*a, b=1, c=2)", True),
        ("f(*a)", "f(b=1, *a)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a)", "f(*, a)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a)", "f(b)", False),
        ("f(a=1)", "f(a=2)", False),
        ("f(a=1)", "f(b=2, a=1)", False),
        ("f(*, a=1)", "f()", False),
        ("f()", "f", False),
        ("E is a ValueError", "E is a Exception", False),
    ],
)
def test_the_pin_allows_an_added_optional_argument_and_catches_a_break(pinned, line, kept):
    assert keeps(line, pinned) is kept


def layer_of(line):
    name = name_in(line).removeprefix("recovery_evidence")
    return max((each for each in LAYERS if name.startswith(f"{each}.")), key=len, default=None)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_public_api_is_as_pinned(layer):
    api, pinned = public_api(load(layer)), [line for line in PINNED if layer_of(line) == layer]
    broken = [line for line in pinned if not keeps(api.get(name_in(line), ""), line)]
    assert not broken, "these break released programs"
    assert not api.keys() - set(map(name_in, pinned)), "new names are for good: pin them if meant"


def test_the_pinned_method_of_a_browser_watcher_is_kept():
    (pinned,) = (line for line in PINNED if layer_of(line) is None)
    assert keeps("playwright watcher.context" + signature(SyncWatcher.context), pinned)


@pytest.mark.parametrize("layer", LAYERS)
def test_public_names_are_in_the_reference_and_classes_report_a_public_module(layer):
    module = load(layer)
    assert set(module.__all__) <= set(
        re.findall(r"\w+", (ROOT / "docs" / "reference" / "api.md").read_text())
    )
    for value in filter(inspect.isclass, (getattr(module, name) for name in module.__all__)):
        assert "._" not in value.__module__, value
        assert getattr(importlib.import_module(value.__module__), value.__name__) is value


def test_importing_the_package_loads_the_domain_alone():
    code = "import sys, recovery_evidence; print(*sys.modules)"
    loaded = python("-c", code, check=True).stdout.split()
    others = re.compile(r"recovery_evidence\.[a-z]|cattr|hypothesis|sqlite3|asyncio|httpx")
    assert list(filter(others.match, loaded)) == []


@pytest.mark.parametrize(
    ("layer", "libraries", "extra"),
    [
        ("testing", ["hypothesis"], "testing"),
        ("adapters.httpx", ["httpx", "httpx2"], "httpx"),
        ("adapters.pydantic", ["pydantic_core"], "pydantic"),
        ("adapters.temporal", ["temporalio"], "temporal"),
        *[
            (f"adapters.{name}", [name], name)
            for name in sorted(set(ADAPTERS) - {"httpx", "pydantic", "temporal", "process"})
        ],
    ],
)
def test_a_missing_extra_is_named(layer, libraries, extra):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({libraries!r}))
try:
    import recovery_evidence.{layer}
except ImportError as error:
    print(error)"""
    assert f"recovery-evidence[{extra}]" in python("-c", code).stdout
