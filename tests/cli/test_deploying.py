"""`init`, and the manual's migrations under the real Alembic and Django."""

import json
import os
from pathlib import Path

import pytest

from recovery_evidence.recording import JournalError, open_journal
from tests.support import ROOT, python
from tests.support.django_app import database_settings
from tests.support.docs import BLOCK, run_block
from tests.support.journals import COMPLETED, fail, succeed
from tests.support.postgres import PASSWORD

BLOCKS = BLOCK.findall((ROOT / "docs/operations/deploy.md").read_text(encoding="utf-8"))


def block(containing):
    [found] = [each for each in BLOCKS if containing in each]
    return found


def test_init_creates_a_journal_and_leaves_an_existing_one_as_it_is(place, cli):
    for _ in range(2):
        assert "is empty" in cli("init")
    with place.open(create=False) as journal:
        succeed(journal.operation("done"))
        fail(journal.operation("held"), marked=True)
        journal.restored()
    before = place.contents()
    assert "Nothing was changed" in cli("init")
    assert place.contents() == before
    assert "until `release`" in cli("status", status=1)


def test_init_does_not_upgrade_a_file_of_format_1(golden, run):
    before = golden.read_bytes()
    run("init", "--journal", golden)
    assert golden.read_bytes() == before


def test_init_prepares_a_target_for_copy_and_fails_on_its_retired_source(journal, target, cli, run):
    succeed(journal.operation("a"))
    run("init", *target.as_journal)
    cli("copy", *target.as_target)
    assert "it is retired" in cli("init", status=2)


def test_init_refuses_a_file_that_is_something_else_or_has_no_folder(tmp_path, run):
    (notes := tmp_path / "notes.txt").write_text("not a journal")
    assert "notes.txt" in run("init", "--journal", notes, status=2)
    assert notes.read_text() == "not a journal"
    run("init", "--journal", tmp_path / "missing" / "journal.db", status=2)
    assert list(tmp_path.iterdir()) == [notes]


def test_init_by_a_role_without_the_right_names_the_cause_and_no_password(postgres, run):
    _, url = postgres.new_role()
    problem = run("init", "--journal", url, "--schema", "not_allowed", status=2)
    assert "permission denied" in problem
    assert PASSWORD not in problem


def test_the_workers_recipe_runs_nothing_until_init_has_run(path, run, monkeypatch):
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", str(path))
    run_block("operations/deploy.md", "DeferredJournal", names := {})
    with pytest.raises(JournalError):
        succeed(names["journal"].operation("a"))
    run("init")
    with names["journal"] as journal:
        succeed(journal.operation("a"))
        assert journal.operation("a").state is COMPLETED


@pytest.fixture
def url(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", url := postgres.new_database())
    return url


def manage(*arguments):
    done = python("-m", *arguments, cwd=os.getcwd())
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_journal_outlives(url, undo_and_redo):
    with open_journal(url, create=False) as journal:
        succeed(journal.operation("a"))
        undo_and_redo()
        assert journal.operation("a").state is COMPLETED


ALEMBIC_ENV = """
import os, sqlalchemy
from alembic import context

url = os.environ["RECOVERY_EVIDENCE_JOURNAL"].replace("postgresql:", "postgresql+psycopg:")
with sqlalchemy.create_engine(url).connect() as connection:
    context.configure(
        connection, target_metadata=sqlalchemy.MetaData(), include_schemas=True,
        include_name=include_name,
    )
    with context.begin_transaction():
        context.run_migrations()
"""


@pytest.mark.large
def test_an_alembic_revision_creates_the_journal_and_autogenerate_spares_it(url):
    from alembic import command
    from alembic.config import Config

    config = Config("alembic.ini")
    config.config_file_name, config.file_config = "alembic.ini", Config().file_config
    config.set_main_option("script_location", "migrations")
    command.init(config, "migrations")
    (env := Path("migrations/env.py")).write_text(block("def include_name") + ALEMBIC_ENV)
    with open(command.revision(config, "journal").path, "a") as revision:
        revision.write(block("def upgrade"))
    command.upgrade(config, "head")
    assert_journal_outlives(
        url, lambda: (command.downgrade(config, "base"), command.upgrade(config, "head"))
    )
    command.check(config)  # raises if autogenerate has anything to do
    env.write_text("include_name = None" + ALEMBIC_ENV)
    careless = command.revision(config, "careless", autogenerate=True)
    assert "op.drop_table('operations'" in Path(careless.path).read_text()


@pytest.mark.large
def test_a_django_migration_creates_the_journal_and_going_back_keeps_it(url, monkeypatch):
    Path("shop/migrations").mkdir(parents=True)
    for name in ("__init__", "migrations/__init__"):
        Path(f"shop/{name}.py").touch()
    Path("shop/migrations/0001_journal.py").write_text(block("class Migration"))
    databases = json.dumps({"default": database_settings(url)})
    Path("settings.py").write_text(f"INSTALLED_APPS = ['shop']\nDATABASES = {databases}")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    assert "shop.0001_journal... OK" in manage("django", "migrate")
    assert_journal_outlives(
        url, lambda: (manage("django", "migrate", "shop", "zero"), manage("django", "migrate"))
    )
