"""One Django model, on a real SQLite database in memory or on PostgreSQL."""

from contextlib import closing, contextmanager
from functools import cache
from urllib.parse import urlsplit


@cache
def booking_model():
    """Sets Django up for this process, with the model's table in SQLite."""
    import django
    from django.conf import settings
    from django.db import connection, models

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(DATABASES={"default": database})
    django.setup()

    class Booking(models.Model):
        order = models.IntegerField(unique=True)
        replaces = models.ForeignKey("self", models.CASCADE, null=True)

        class Meta:
            app_label = "shop"

    with connection.schema_editor() as editor:
        editor.create_model(Booking)
    return Booking


def database_settings(url):
    parts = urlsplit(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
    }


@contextmanager
def on_postgres(url):
    """Within the block, Django's default database is this empty one, with the model's table."""
    from django.db import connections
    from django.db.utils import ConnectionHandler

    model, sqlite = booking_model(), connections["default"]
    with closing(ConnectionHandler({"default": database_settings(url)})["default"]) as connection:
        connections["default"] = connection
        try:
            with connection.schema_editor() as editor:
                editor.create_model(model)
            yield
        finally:
            connections["default"] = sqlite
