"""Where a durable journal is, for code and for the command, and a quick way to make it large."""

import sqlite3
from contextlib import closing

from recovery_evidence.recording import open_journal
from tests.support.journals import fail
from tests.support.postgres import new_schema


class Place:
    """A file's path, or a new schema on a test server. Making one creates no journal."""

    def __init__(self, path=None, server=None):
        self.server = server
        self.location = server.url if server else str(path)
        self.options = {"schema": new_schema()} if server else {}
        self.as_journal = ["--journal", self.location]
        self.as_target = ["--to", self.location]
        if server:
            self.as_journal += ["--schema", self.options["schema"]]
            self.as_target += ["--to-schema", self.options["schema"]]

    def open(self, **options):
        return open_journal(self.location, **self.options, **options)

    def sql(self, statement):
        """Runs one statement on the journal's tables, and gives its rows."""
        if self.server:
            connection = self.server.connect(options=f"-c search_path={self.options['schema']}")
        else:
            connection = sqlite3.connect(self.location, isolation_level=None)
        with closing(connection):
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def contents(self):
        with self.open(create=False) as journal:
            return {each.name: (each.snapshot(), each.history) for each in journal.operations()}

    def multiply(self, name, count):
        """Add copies of one operation's rows, named `name-00000001` and so on."""
        new_name = f"'{name}-' || substr(CAST(100000000 + n AS text), 2)"
        if self.server:
            new_name = f"convert_to({new_name}, 'UTF8')"
        for table in ("operations", "events"):
            others = ", ".join(self._columns(table)[1:])
            self.sql(
                f"""WITH RECURSIVE numbers (n) AS (
                    SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}
                ) INSERT INTO {table} SELECT {new_name}, {others}
                FROM numbers CROSS JOIN {table} WHERE name = '{name}'"""
            )

    def backdate(self, name, seconds):
        """Make an operation older. In SQLite it must have had a step that is not inline."""
        self.sql(
            f"""UPDATE operations SET claimed_at = claimed_at - {seconds},
            changed_at = changed_at - {seconds} WHERE name = '{name}'"""
        )

    def _columns(self, table):
        query = f"SELECT name FROM pragma_table_info('{table}')"
        if self.server:
            query = f"""SELECT attname FROM pg_attribute
                WHERE attrelid = '{table}'::regclass AND attnum > 0 ORDER BY attnum"""
        return [column for (column,) in self.sql(query)]


def fill(place, size, held, padding=""):
    """Make a journal of `size` operations: `held` quarantined ones, and the rest completed."""
    with place.open() as journal:
        fail(journal.operation(f"held{padding}"), marked=True)

        @journal.once(lambda: f"done{padding}")
        def charge() -> str:
            return "ch_3Nq8aLLkdIwHu7ix0snN0B15"

        charge()
    place.multiply(f"held{padding}", held - 1)
    place.multiply(f"done{padding}", size - held - 1)
