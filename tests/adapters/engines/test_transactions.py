"""The manual's recipe for a Django transaction completes an operation only if its row is there."""

from contextlib import ExitStack, suppress

import pytest
from django.db import DatabaseError, OperationalError, connection, transaction
from django.db.models.signals import post_save

from recovery_evidence.recording import manual, open_journal
from tests.support import ROOT
from tests.support.django_app import booking_model, on_postgres
from tests.support.docs import BLOCK
from tests.support.journals import COMPLETED, QUARANTINED, READY

BLOCKS = BLOCK.findall((ROOT / "docs" / "guide" / "blocks.md").read_text(encoding="utf-8"))
[RECIPE] = [each for each in BLOCKS if "Booking" in each]

only_on_postgres = pytest.mark.parametrize("bookings", ["postgres"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres"])
def bookings(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        if request.param == "postgres":
            stack.enter_context(on_postgres(request.getfixturevalue("postgres").new_database()))
        booking_model().objects.all().delete()
        yield booking_model().objects


def book(after_saving=lambda: None, recipe=RECIPE):
    """Runs the recipe, and gives the operation's state and the number of rows."""
    model = booking_model()

    def once_saved(**_):
        post_save.disconnect(once_saved)
        after_saving()

    post_save.connect(once_saved)
    with open_journal("bookings.db") as journal:
        with suppress(DatabaseError, RuntimeError):
            exec(recipe, {"Booking": model, "journal": journal, "manual": manual})
        post_save.disconnect(once_saved)
        return journal.operation("book-17").state, model.objects.count()


def swallowed(work):
    def run():
        with pytest.raises(DatabaseError):
            work()

    return run


def book_again():
    booking_model().objects.create(order=17)


def bad_raw_sql():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 / 0")


def bad_read():
    return list(booking_model().objects.extra(where=["1 / 0 = 1"]))


@pytest.mark.parametrize(
    "trouble",
    [book_again, swallowed(book_again), lambda: transaction.set_rollback(True)],
    ids=["an error", "a swallowed error", "a request to roll back"],
)
def test_a_transaction_that_django_rolls_back_is_run_again(bookings, trouble):
    assert book(trouble) == (READY, 0)
    assert book() == (COMPLETED, 1)


@only_on_postgres
@pytest.mark.parametrize("statement", [bad_read, bad_raw_sql])
def test_a_transaction_that_postgres_aborted_unknown_to_django_is_run_again(bookings, statement):
    assert book(swallowed(statement)) == (READY, 0)
    assert book() == (COMPLETED, 1)


@only_on_postgres
def test_without_the_recipes_last_statement_an_aborted_transaction_would_complete(bookings):
    careless = RECIPE.replace('cursor.execute("SELECT 1")', "assert not transaction.get_rollback()")
    assert book(swallowed(bad_raw_sql), careless) == (COMPLETED, 0)


def test_the_recipe_refuses_to_run_inside_an_outer_transaction(bookings):
    with transaction.atomic():
        assert book() == (READY, 0)
    assert book() == (COMPLETED, 1)


@only_on_postgres
@pytest.mark.parametrize(("is_checked", "state"), [(False, QUARANTINED), (True, READY)])
def test_a_broken_foreign_key_quarantines_unless_it_is_checked_before_the_mark(
    bookings, is_checked, state
):
    check = "connection.check_constraints(); " * is_checked
    recipe = RECIPE.replace("attempt.begin_effect()", f"{check}attempt.begin_effect()")
    assert book(lambda: bookings.update(replaces_id=999), recipe) == (state, 0)


def test_a_commit_whose_answer_is_lost_quarantines(bookings, monkeypatch):
    commit = connection.commit

    def commit_and_lose_the_answer():
        commit()
        raise OperationalError

    with monkeypatch.context() as patch:
        patch.setattr(connection, "commit", commit_and_lose_the_answer)
        assert book() == (QUARANTINED, 1)
