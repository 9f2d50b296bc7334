"""A journal moves whole, and at no moment can two journals run the same name."""

import itertools
import os
import signal
import sqlite3
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

from recovery_evidence import intent_digest
from recovery_evidence._cli import main
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptRefusedError,
    Found,
    JournalError,
    PostgresJournal,
    manual,
)
from recovery_evidence.recording._core.model import Receipt
from recovery_evidence.recording._storage.postgres.connection import Connection
from recovery_evidence.recording._storage.protocol import Mode
from recovery_evidence.recording._storage.recorder import Recorder
from tests.support import wait_until
from tests.support.forks import start
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    Worker,
    expired,
    fail,
    leaking,
    recover,
    resolve,
    succeed,
)
from tests.support.places import Place
from tests.support.postgres import PostgresServer

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def populate(journal):
    succeed(journal.operation("pruned"))
    journal.prune(timedelta(0))
    with journal.operation("plain", intent=intent_digest(b"x")).attempt(scope="s\0"):
        pass
    succeed(journal.operation("a\0'é\\x00\U0001f600"), 'r\0"\\' + "é" * 200_000)
    fail(journal.operation("ready"), marked=False)
    fail(journal.operation("held"), leaking(KeyError()), marked=True)
    Worker(journal.operation("leased"), lease=3600, marked=True)
    expired(journal.operation("voidable"), marked=True, voidable=True)
    journal.operation("withdrawn").withdraw()
    zombie = Worker(late := journal.operation("late"), marked=True)
    recover(late)
    resolve(late, committed=False)
    Worker(late)
    zombie.end()


def takes_steps(place):
    """Whether a new name can run there. It leaves no trace in a journal that does not."""
    with suppress(JournalError), place.open(create=False) as journal:
        succeed(journal.operation("probe"))
        return True
    return False


def cut_short(monkeypatch, cli, target, method="counts", calls=0):
    """Press Ctrl-C in a copy. By default, that is when the target has just been filled."""
    original, left = getattr(Recorder, method), iter(range(calls))

    def interrupt(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, method, interrupt)
        cli("copy", *target.as_target, status=130)


def test_copy_moves_everything_and_work_goes_on_in_the_target(journal, place, target, cli):
    populate(journal)
    before = place.contents()
    assert "Operations copied: 9\n" in cli("copy", *target.as_target)
    assert target.contents() == before == place.contents()
    with target.open(create=False) as moved:
        with pytest.raises(AlreadyCompletedError):
            succeed(moved.operation("pruned"))
        succeed(moved.operation("ready"))
        assert [attempt.id.number for attempt in moved.operation("ready").history] == [1, 2]
        revision = before["held"][0].revision
        assert resolve(moved.operation("held"), committed=True, revision=revision) is COMPLETED
        assert moved.operation("voidable").reconcile(lambda _: None, void=lambda _: True) is READY
        assert moved.operation("late").reconcile(lambda _: Found("r")) is COMPLETED
    assert takes_steps(target)
    after = target.contents()
    assert "already finished" in cli("copy", *target.as_target)
    assert target.contents() == after


def test_copy_keeps_each_receipts_form(journal, target, cli):
    @journal.once(lambda: "text")
    def text() -> str:
        return "17"

    @journal.once(lambda: "json")
    def number() -> int:
        return 17

    text(), number(), succeed(journal.operation("unknown"), "17")
    cli("copy", *target.as_target)
    with target.open() as moved:
        for form in ("text", "json", "unknown"):
            assert moved._recorder.read(form).record.receipt == Receipt("17", form)


def test_a_file_of_format_1_moves_and_its_copy_moves_on(golden, target, new_place, run):
    before, last = Place(golden).contents(), new_place("sqlite")
    run("copy", "--journal", golden, *target.as_target)
    run("copy", *target.as_journal, *last.as_target)
    assert last.contents() == before
    assert [takes_steps(each) for each in (Place(golden), target, last)] == [False, False, True]
    assert "in use" in run("copy", *last.as_journal, *target.as_target, status=2)


def test_the_copy_of_a_restored_journal_still_awaits_its_release(journal, target, cli, monkeypatch):
    fail(journal.operation("a"), marked=False)
    journal.restored()
    cut_short(monkeypatch, cli, target)
    cli("copy", *target.as_target)
    with target.open() as moved:
        with pytest.raises(AttemptRefusedError, match="has not been released"):
            succeed(moved.operation("lost"))
        moved.release()
    assert takes_steps(target)


def test_a_retired_journal_reads_but_takes_no_step_whatever_is_tried(journal, new_place, cli):
    fail(journal.operation("ready"), marked=False)
    fail(journal.operation("held"), marked=True)
    succeed(journal.operation("done"))
    unmarked, marked = Worker(journal.operation("a")), Worker(journal.operation("b"), marked=True)
    listing = cli("list", "--json")
    cli("copy", *new_place("sqlite").as_target)
    for step in (
        journal.release,
        journal.restored,
        lambda: journal.prune(timedelta(0), forget=True),
        lambda: succeed(journal.operation("new")),
        lambda: succeed(journal.operation("ready")),
        lambda: resolve(journal.operation("held"), committed=False),
        journal.operation("other").withdraw,
        unmarked.attempt.begin_effect,
        marked.attempt.begin_effect,
        marked.end,
    ):
        with pytest.raises(JournalError, match="it is retired"):
            step()
    assert cli("list", "--json") == listing
    assert "takes no steps: it is retired" in cli("status", status=1)
    assert "recovery-evidence" not in cli("show", "held")
    assert "it is retired" in cli("show", "new", status=2)


def test_copy_leaves_no_mark_behind_though_workers_were_not_stopped(journal, target, cli):
    effects = []

    def work(worker):
        with suppress(JournalError):
            for number in itertools.count():
                with journal.operation(name := f"{worker}-{number}").attempt(manual) as attempt:
                    attempt.begin_effect()
                    effects.append(name)
                if len(effects) > 3000:
                    threading.Event().wait(0.01)

    threads = [threading.Thread(target=work, args=[each], daemon=True) for each in range(3)]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(effects) > 30)
    cli("copy", *target.as_target)
    for thread in threads:
        thread.join()
    assert {name for name, (seen, _) in target.contents().items() if seen.marked} == set(effects)


@pytest.mark.parametrize("kinds", [("sqlite", "postgres"), ("postgres", "sqlite")], ids="-".join)
def test_copy_can_be_run_again_after_a_kill_at_any_write(kinds, new_place, run, monkeypatch):
    """A kill comes just before or just after each of the copy's commits, in turn."""
    for store in ("sqlite.store", "postgres.bulk"):
        monkeypatch.setattr(f"recovery_evidence.recording._storage.{store}.MAX_BATCH_ROWS", 2)
    seen = set()
    for moment in itertools.count():
        place, target = map(new_place, kinds)
        with place.open() as journal:
            for name in "abc":
                succeed(journal.operation(name))
        before, words = place.contents(), ["copy", *place.as_journal, *target.as_target]
        process = start(lambda: (die_at_commit(moment), main(words)))  # noqa: B023
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        is_retired = place.sql("SELECT mode FROM journal") == [(Mode.RETIRED.value,)]
        status = run("status", *place.as_journal, status=int(is_retired))
        assert ("it is retired" in status) is is_retired
        if is_open := takes_steps(target):
            assert is_retired
        seen.add((is_retired, is_open))
        run(*words)
        assert {name: each for name, each in target.contents().items() if name != "probe"} == before
        assert (takes_steps(place), is_open or takes_steps(target)) == (False, True)
    assert seen == {(False, False), (True, False), (True, True)}


def die_at_commit(moment):
    left = iter(range(moment))

    def tick():
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    class Dying(sqlite3.Connection):
        def execute(self, statement, *values):
            return around(statement == "COMMIT", super().execute, statement, *values)

    def around(commits, call, *arguments, **values):
        commits and tick()
        result = call(*arguments, **values)
        commits and tick()
        return result

    connect, script, run = sqlite3.connect, Connection.script, Connection.run
    sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Dying)
    Connection.script = lambda self, text: around(text == "COMMIT", script, self, text)
    Connection.run = lambda *both, **values: around("synced" in values, run, *both, **values)


def test_a_target_takes_no_step_until_it_is_whole(journal, target, cli, run, monkeypatch):
    fail(journal.operation("a"), marked=False)
    cut_short(monkeypatch, cli, target)
    with target.open() as moved:
        for step in (moved.release, moved.restored, lambda: succeed(moved.operation("a"))):
            with pytest.raises(JournalError, match="the copy into it has not finished"):
                step()
        assert moved.operation("unknown").state is QUARANTINED
    assert "has not finished" in run("copy", *target.as_journal, "--to", "/none/a.db", status=2)


def test_a_copy_goes_on_after_its_source_has_failed_over(tmp_path, run, monkeypatch):
    target = Place(tmp_path / "moved.db")
    with PostgresServer() as primary:
        with PostgresJournal(primary.url) as journal:
            succeed(journal.operation("a"))
        cut_short(monkeypatch, lambda *a, **k: run(*a, "--journal", primary.url, **k), target)
        with PostgresServer(primary) as replica:
            replica.promote()
            again = ("copy", "--journal", replica.url, *target.as_target)
            assert "timeline has changed" in run(*again, status=2)
            run(*again, "--trust-failover")
    with target.open() as moved:
        assert moved.operation("a").state is COMPLETED
    assert takes_steps(target)


def test_a_lost_target_can_be_replaced_but_only_one_ever_opens(
    journal, target, new_place, cli, monkeypatch
):
    succeed(journal.operation("a"))
    second, third = new_place("sqlite"), new_place("sqlite")
    cut_short(monkeypatch, cli, target)
    cut_short(monkeypatch, cli, second, "swap_standing", calls=2)  # handed over, and not yet open
    for other in (target, third):
        assert "can feed only one" in cli("copy", *other.as_target, status=2)
    assert not os.path.exists(third.location)
    cli("copy", *second.as_target)
    assert (takes_steps(target), takes_steps(second)) == (False, True)


def test_of_two_copies_at_once_the_first_to_be_whole_wins(
    journal, place, target, new_place, cli, monkeypatch
):
    succeed(journal.operation("a"))
    rival, counts = new_place("sqlite"), Recorder.counts

    def be_overtaken(recorder):
        monkeypatch.setattr(Recorder, "counts", counts)
        cli("copy", *rival.as_target)
        return counts(recorder)

    monkeypatch.setattr(Recorder, "counts", be_overtaken)
    assert "another process changed it" in cli("copy", *target.as_target, status=2)
    assert [takes_steps(each) for each in (place, target, rival)] == [False, False, True]


def test_a_target_that_lost_rows_never_opens(journal, target, cli, monkeypatch):
    for name in "ab":
        succeed(journal.operation(name))
    cut_short(monkeypatch, cli, target)
    target.sql("DELETE FROM operations WHERE name = 'a'")
    assert "does not match the source" in cli("copy", *target.as_target, status=2)
    assert not takes_steps(target)


def test_copy_refuses_a_target_in_use_and_accepts_an_empty_one(journal, place, target, cli):
    succeed(journal.operation("a"))
    with target.open() as other:
        succeed(other.operation("b"))
        assert "it is in use" in cli("copy", *target.as_target, status=2)
        assert (takes_steps(place), takes_steps(target)) == (True, True)
        other.prune(timedelta(0), forget=True)
    cli("copy", *target.as_target)
    assert list(target.contents()) == ["a", "probe"]


def test_a_target_that_comes_into_use_meanwhile_is_left_alone(journal, target, cli, monkeypatch):
    succeed(journal.operation("a"))
    stand = Recorder.swap_standing
    with target.open() as other:

        def after_a_worker(*arguments):
            other.operation("b").withdraw()
            return stand(*arguments)

        monkeypatch.setattr(Recorder, "swap_standing", after_a_worker)
        assert "another process changed it" in cli("copy", *target.as_target, status=2)
    assert list(target.contents()) == ["b"]


def test_copy_refuses_the_unfinished_target_of_another_source(
    journal, golden, target, cli, run, monkeypatch
):
    cut_short(monkeypatch, cli, target)
    assert "it is in use" in run("copy", "--journal", golden, *target.as_target, status=2)
    assert takes_steps(Place(golden))


@pytest.mark.parametrize("is_empty", [True, False])
def test_copy_refuses_its_source_as_the_target_however_it_is_spelt(
    journal, place, cli, tmp_path, is_empty
):
    if not is_empty:
        succeed(journal.operation("a"))
    if place.server:
        alias = place.location.replace("127.0.0.1", "localhost")
    else:
        os.link(place.location, alias := tmp_path / "alias.db")
    for location in (place.location, alias):
        problem = cli("copy", "--to", location, status=2)
        assert "the target is the source" in problem or "it is in use" in problem
    assert takes_steps(place)


def test_a_target_that_cannot_be_used_retires_nothing(journal, place, cli, tmp_path):
    (tmp_path / "notes.txt").write_text("not a journal")
    for location in (tmp_path / "notes.txt", tmp_path / "missing" / "a.db", "mysql://a/b", ""):
        cli("copy", "--to", location, status=2)
    assert "--to-schema: " in cli("copy", "--to", tmp_path / "a.db", "--to-schema=a", status=2)
    assert takes_steps(place)
