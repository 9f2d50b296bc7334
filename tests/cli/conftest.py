import itertools

import pytest

from recovery_evidence._cli import main
from tests.conftest import DURABLE_KINDS
from tests.support.places import Place


@pytest.fixture(autouse=True)
def _no_default_journal(monkeypatch):
    monkeypatch.delenv("RECOVERY_EVIDENCE_JOURNAL", raising=False)


@pytest.fixture
def new_place(request, tmp_path):
    numbers = itertools.count()

    def new_place(kind):
        if kind == "postgres":
            return Place(server=request.getfixturevalue("postgres"))
        return Place(tmp_path / f"journal-{next(numbers)}.db")

    return new_place


@pytest.fixture(params=DURABLE_KINDS)
def place(request, new_place):
    return new_place(request.param)


@pytest.fixture(params=DURABLE_KINDS, ids=lambda kind: f"to_{kind}")
def target(request, new_place):
    return new_place(request.param)


@pytest.fixture
def journal(place):
    with place.open() as journal:
        yield journal


@pytest.fixture
def run(capsys):
    """Runs the command, checks its status, and gives all that it printed."""

    def run(*arguments, status=0):
        try:
            found = main(list(map(str, arguments)))
        except SystemExit as exit:
            found = exit.code
        output = "".join(capsys.readouterr())
        assert found == status, output
        assert "unexpected" not in output
        return output

    return run


@pytest.fixture
def cli(place, run):
    return lambda verb, *more, status=0: run(verb, *place.as_journal, *more, status=status)
