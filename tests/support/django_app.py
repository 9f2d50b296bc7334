"""One Django model, on a real SQLite database in memory."""

from functools import cache


@cache
def booking_model():
    import django
    from django.conf import settings
    from django.db import connection, models

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(DATABASES={"default": database})
    django.setup()

    class Booking(models.Model):
        order = models.IntegerField(unique=True)

        class Meta:
            app_label = "shop"

    with connection.schema_editor() as editor:
        editor.create_model(Booking)
    return Booking
