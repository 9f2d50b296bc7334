"""`status` shows work that failed safely and was never run again."""

import json

from tests.support.journals import Worker, expired, fail, resolve, succeed

HOUR = 3600


def test_status_counts_each_way_of_becoming_ready_as_unfinished(journal, cli):
    fail(journal.operation("failed safely"), marked=False)
    Worker(journal.operation("ended without an effect")).end()
    expired(journal.operation("expired"))
    fail(journal.operation("freed"), marked=True)
    resolve(journal.operation("freed"), committed=False)
    for name, then in {"done": succeed, "running": Worker, "gone": lambda o: o.withdraw()}.items():
        fail(journal.operation(name), marked=False)
        then(journal.operation(name))
    journal.operation("never tried").reconcile()
    assert json.loads(cli("status", "--json"))["unfinished"] == 4
    assert cli("status").startswith("ready\t4\n")


def test_status_exits_1_only_for_work_unfinished_for_longer_than_asked(journal, place, cli):
    for name, hours in {"a": 2, "b": 5, "c": 0}.items():
        fail(journal.operation(name), marked=False)
        place.backdate(name, hours * HOUR)
    oldest = cli("status").splitlines()[-2]
    assert oldest.startswith("Oldest unfinished: b, ready, by pid")
    assert oldest.endswith("last step 5h ago")
    assert json.loads(cli("status", "--json"))["unfinished_too_long"] is None
    assert "too long" not in cli("status", "--unfinished-for", "6h")
    assert "Unfinished for too long: 1\n" in cli("status", "--unfinished-for", "3h", status=1)
    data = json.loads(cli("status", "--unfinished-for", "1h", "--json", status=1))
    assert (data["unfinished"], data["unfinished_too_long"], data["oldest_held"]) == (3, 2, None)
    assert data["oldest_unfinished"]["name"] == "b"
    assert 5 * HOUR <= data["oldest_unfinished"]["age_seconds"] < 5 * HOUR + 600
    cli("status", "--unfinished-for", "0s", status=1)
    succeed(journal.operation("a"))
    journal.operation("b").withdraw()
    cli("status", "--unfinished-for", "1h")


def test_status_exits_1_for_a_worker_without_a_lease_that_has_run_too_long(journal, place, cli):
    for name, lease in {"dead": None, "leased": 9 * HOUR}.items():
        Worker(journal.operation(name), lease=lease).attempt.set_receipt("r")
        place.backdate(name, 2 * HOUR)
    cli("status", "--unfinished-for", "3h")
    assert "without a lease for too long: 1\n" in cli("status", "--unfinished-for", "1h", status=1)


def test_status_of_an_empty_journal_has_nothing_unfinished(journal, cli):
    data = json.loads(cli("status", "--unfinished-for", "0s", "--json"))
    assert (data["unfinished"], data["unfinished_too_long"]) == (0, 0)
    assert data["oldest_unfinished"] is None


def test_status_finds_unfinished_work_in_a_file_of_format_1(golden, run):
    data = json.loads(run("status", "--journal", golden, "--json", status=1))
    assert data["unfinished"] == data["counts"]["ready"] > 0
    assert data["oldest_unfinished"]["attempt"]["number"] >= 1


def test_status_refuses_an_age_without_a_unit(golden, run):
    assert "such as 90d" in run("status", "--journal", golden, "--unfinished-for=1", status=2)


def test_show_says_what_to_do_about_an_unfinished_operation(journal, cli):
    fail(journal.operation("a"), marked=False)
    assert "It is unfinished: send its task again" in cli("show", "a")
