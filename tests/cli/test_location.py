"""How the command finds its journal, and what it says when it cannot work."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from recovery_evidence._cli import _operator, main
from tests.support import STORED, python
from tests.support.journals import COMPLETED, fail, succeed
from tests.support.places import Place
from tests.support.postgres import PASSWORD, PgBouncer, PostgresServer, url_at


def test_the_journal_defaults_to_the_setting_and_the_flag_wins(golden, run, monkeypatch):
    assert "required: --journal" in run("list", status=2)
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", "")
    assert "required: --journal" in run("list", status=2)
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", str(golden))
    assert f"--journal={golden} " in run("show", "held")
    assert "No such file" in run("list", "--journal", golden.with_name("other.db"), status=2)


def test_a_printed_command_keeps_the_flags_and_leaves_a_password_to_the_setting(
    new_place, run, monkeypatch
):
    place = new_place("postgres")
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", place.location)
    flags = [f"--schema={place.options['schema']}", "--trust-failover", "--no-prepare"]
    with place.open() as journal:
        fail(journal.operation("a"), marked=True)
        words = shlex.split(json.loads(run("show", *flags, "a", "--json"))["next"][0]["command"])
        assert words[1:6] == ["resolve", *flags, "--attempt"]
        run(*words[1:])
        assert journal.operation("a").state is COMPLETED


@pytest.mark.parametrize("key", ["password", "pass%77ord"])
def test_a_printed_command_keeps_a_urls_options_but_not_its_password(new_place, run, key):
    place = new_place("postgres")
    with place.open() as journal:
        fail(journal.operation("a"), marked=True)
    bare = place.location.replace(f":{PASSWORD}", "")
    text = run(
        "show", *place.as_journal, "--journal", f"{bare}&{key}={PASSWORD}&sslpassword=x", "a"
    )
    assert f"'--journal={bare}' " in text
    assert PASSWORD not in text


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://admin:s3cret@{place}/postgres",
        "postgresql://admin@{place}/postgres?password=s3cret",
        "postgresql://admin@{place}/postgres?pass%77ord=s3cret&nonsense=1",
        "postgresql://admin:s3c@ret/s3c@{place}/postgres",
        "postgresql://admin:s3c'r \"s3c\\\n@{place}/postgres",
        "postgresql://admin:s3c'ret@{place}/postgres",
        "postgresql+psycopg://admin:s3cret@{place}/postgres",
        "postgresql:/admin:s3cret@{place}/postgres",
        "postgresql//admin:s3cret@{place}/postgres",
        "admin:s3cret@{place}/postgres",
        "user=admin password = 's3cret'",
    ],
)
def test_no_message_holds_a_password(postgres, golden, run, monkeypatch, tmp_path, form):
    monkeypatch.chdir(tmp_path)
    url = form.format(place=f"127.0.0.1:{postgres.port}")
    for arguments in (
        ["list", "--journal", url],
        ["copy", "--journal", golden, "--to", url],
        ["list", "--journal", golden, url],
        ["list", "--journal", golden, "--state", url],
        ["list", f"--j={url}"],
        ["--journal", url, "list"],
        ["show", "--journal", golden, url],
        ["decide", url],
    ):
        assert "s3c" not in run(*arguments, status=2)
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", url)
    assert "s3c" not in run("status", status=2) + run("status", "--help")


@pytest.mark.parametrize("flag", ["--schema=x", "--trust-failover", "--no-prepare"])
def test_a_flag_for_postgres_is_refused_for_a_sqlite_file(golden, run, flag):
    assert f"{flag}: expected --journal" in run("list", "--journal", golden, flag, status=2)


def test_the_commands_work_through_a_pooler(new_place, postgres, run):
    place, target = new_place("postgres"), new_place("postgres")
    with place.open() as journal:
        succeed(journal.operation("a"))
    with PgBouncer(postgres) as pooler:
        pooled = [*place.as_journal, "--journal", pooler.url, "--no-prepare"]
        assert run("list", *pooled) == "completed\ta\t-\n"
        run("copy", *pooled, *target.as_target, "--to", pooler.url)
    assert target.contents() == place.contents()


def test_after_a_failover_status_says_so_and_copy_waits_for_the_restore(new_place, run):
    target = new_place("sqlite")
    with PostgresServer() as primary:
        place = Place(server=primary)
        with place.open() as journal:
            succeed(journal.operation("a"))
        with PostgresServer(primary) as replica:
            replica.promote()
            promoted = [*place.as_journal, "--journal", replica.url]
            assert "timeline has changed" in run("status", *promoted, status=1)
            assert "timeline has changed" not in run("status", *promoted, "--trust-failover")
            assert "timeline has changed" in run("copy", *promoted, *target.as_target, status=2)
            assert not os.path.exists(target.location)
            run("restored", *promoted)
            run("copy", *promoted, *target.as_target)
    assert "recovery-evidence release" in run("show", *target.as_journal, "lost")


def test_a_url_without_the_extra_names_the_extra(postgres):
    code = """
import sys
sys.modules["psycopg"] = None
from recovery_evidence._cli import main
sys.exit(main())"""
    result = python("-c", code, "list", "--journal", url_at(postgres.port))
    assert result.returncode == 2
    assert result.stderr.endswith("recovery-evidence[postgres]\n")


def test_list_in_a_read_only_folder_names_the_cause():
    code = """
import functools, importlib.metadata, os, sys
importlib.metadata.version = functools.cache(importlib.metadata.version)
from recovery_evidence._cli import main
main(["list", "--journal", sys.argv[1]])  # loads the library, which the next user may not read
if os.geteuid() == 0:
    os.setuid(65534)  # root may write to anything
sys.exit(main(["list", "--journal", sys.argv[2]]))"""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        paths = [shutil.copy(STORED / "journal-v1.db", each) for each in (other, folder)]
        os.chmod(folder, 0o555)
        result = python("-c", code, *paths)
        assert result.returncode == 2
        assert "its folder is read-only" in result.stderr
        assert os.listdir(folder) == ["journal-v1.db"]
        assert Path(paths[1]).read_bytes() == (STORED / "journal-v1.db").read_bytes()


@pytest.mark.parametrize("error", [MemoryError, RecursionError, AssertionError])
def test_a_crash_is_status_2_and_one_line(golden, capsys, monkeypatch, error):
    def crash(*_):
        raise error

    monkeypatch.setattr(_operator, "looks", crash)
    assert main(["list", "--journal", str(golden)]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_an_error_that_cannot_be_printed_is_never_status_1(tmp_path):
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "recovery_evidence", "status", "--journal", tmp_path / "a"]
        assert subprocess.run(words, stderr=full).returncode not in (0, 1)
