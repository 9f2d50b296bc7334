"""Make the files `journal-0.3.*` with the released code: `python -m tests.stored.make_0_3 FOLDER`.

The stored ones are never made again, since they are the record of what those releases wrote.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.support import STORED, python
from tests.support.postgres import PostgresServer
from tests.support.released import COMMITS, environment_of


def write(location, options, report):
    # The program is passed as text, so that no path ends up in the stored stacks.
    program = (STORED / "recipe_0_3.py").read_text()
    with tempfile.TemporaryDirectory() as scratch:
        for release in COMMITS:
            environment = environment_of(release, Path(scratch))
            done = python("-c", program, release, location, json.dumps(options), env=environment)
            assert done.returncode == 0, done.stderr
    report.write_text(done.stdout)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder / "journal-0.3.db", {}, folder / "journal-0.3.db.json")
    with PostgresServer() as server:
        write(server.url, {"schema": "golden"}, folder / "journal-0.3.sql.json")
        (folder / "journal-0.3.sql").write_text(server.dump("-n", "golden", "-O", "-x"))
