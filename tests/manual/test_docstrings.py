"""The docstrings are the reference, so they must be complete and their examples must run."""

import doctest
import enum
import importlib
import inspect
import pkgutil
import re

import pytest

from recovery_evidence import adapters

ADAPTERS = [each.name for each in pkgutil.iter_modules(adapters.__path__) if each.name[0] != "_"]
LAYERS = ("", ".wire", ".recording", ".testing", ".adapters", *(f".adapters.{a}" for a in ADAPTERS))
OPTIONAL_LIBRARIES = {".adapters.celery": "celery", ".adapters.temporal": "temporalio"}
MADE_BY_THE_LIBRARY = re.compile(r"Attempt|Mark|Operation|Gate|Journal|\w+Watcher")

each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer[1:] or "domain")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("recovery_evidence")


def public_objects(layer):
    """Each public function, class, method and property of a layer, by its name."""
    if layer in OPTIONAL_LIBRARIES:
        pytest.importorskip(OPTIONAL_LIBRARIES[layer])
    module = importlib.import_module(f"recovery_evidence{layer}")
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            found[name] = value
        for cls in filter(is_ours, value.__mro__) if inspect.isclass(value) else ():
            for key in (key for key in vars(cls) if key[0] != "_"):
                member = inspect.getattr_static(value, key)
                member = getattr(member, "__func__", member)
                if inspect.isfunction(member) or isinstance(member, property):
                    found[f"{name}.{key}"] = member
    return found


def docstring_of(value):
    """A method may inherit its docstring, but a class needs its own."""
    return (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""


def arguments_of(value):
    if isinstance(value, enum.EnumType):
        return list(value.__members__)
    if inspect.isclass(value):
        if MADE_BY_THE_LIBRARY.fullmatch(value.__name__) or not is_ours(value.__init__):
            return []
        value = value.__init__
    if isinstance(value, property):
        return []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


def unexplained(value):
    """The arguments, or an enum's members, without an entry such as `name: what it is`."""
    entries = re.findall(r"^\s+([*\w, ]+?)(?: \(.*\))?:\s", docstring_of(value), re.MULTILINE)
    explained = set(re.findall(r"\w+", " ".join(entries)))
    return [name for name in arguments_of(value) if name not in explained]


def test_an_argument_that_a_docstring_only_mentions_counts_as_unexplained():
    def charge(order, *cards, amount):
        """Charges `amount`.

        Args:
            order: The order.
            *cards: The cards.
        """

    assert unexplained(charge) == ["amount"]


@each_layer
def test_every_public_object_has_a_docstring_that_explains_each_argument(layer):
    faults = {}  # by object, so that a method that many classes inherit is named once
    for name, value in public_objects(layer).items():
        if not docstring_of(value):
            faults.setdefault(value, f"{name} has no docstring")
        elif missing := unexplained(value):
            faults.setdefault(value, f"{name} does not explain {', '.join(missing)}")
    assert not faults, "\n".join(["", *faults.values()])


@each_layer
def test_every_example_in_a_docstring_prints_what_it_shows(layer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstrings = {docstring_of(value): name for name, value in public_objects(layer).items()}
    module = importlib.import_module(f"recovery_evidence{layer}")
    for name in module.__all__:
        if is_ours(type(value := getattr(module, name))):  # an object such as `manual`
            docstrings.setdefault(value.__doc__ or "", name)
    docstrings[module.__doc__] = module.__name__

    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for text, name in docstrings.items():
        example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
        runner.run(example, out=report.append)
    assert not report, "".join(report)
