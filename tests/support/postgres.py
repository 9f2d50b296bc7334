"""Real PostgreSQL servers of the tests' own, on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from tests.support import wait_until
from tests.support.fault_server import HOST

SETTING = "RECOVERY_EVIDENCE_POSTGRES_BIN"
ADMIN = "admin"
PASSWORD = "hunter2-" + secrets.token_hex(8)  # of every role

# The servers refuse to run as root.
_NOBODY = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
_AS_OWNER = {"user": _NOBODY.pw_uid, "group": _NOBODY.pw_gid, "extra_groups": []} if _NOBODY else {}


def require_program(name):
    """Its path: in the setting's folder, on PATH, or in its usual place. Else a skip or failure."""
    usual = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [os.environ.get(SETTING), os.environ.get("PATH"), *usual, "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(str(each) for each in folders if each))
    if path is None:
        reason = f"no {name} on PATH or in its usual place, and {SETTING} does not name its folder"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path


def require_postgres():
    """The folder of the server's programs."""
    return Path(require_program("initdb")).resolve().parent


def new_schema():
    return f"journal_{secrets.token_hex(6)}"


def url_at(port, user=ADMIN, database="postgres", password=PASSWORD):
    return f"postgresql://{user}:{password}@{HOST}:{port}/{database}?sslmode=disable"


def _resume(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


class _Daemon(ExitStack):
    """Has a port and a folder, and runs from the start of its `with` block to the end."""

    process = None

    def __enter__(self):
        with ExitStack() as stack:
            # While this socket is bound, no other test gets the port, even across a restart.
            reserved = stack.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind((HOST, 0))
            self.port = reserved.getsockname()[1]
            self.url = url_at(self.port)
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if _NOBODY:
                os.chown(self.folder, _NOBODY.pw_uid, _NOBODY.pw_gid)
            self.set_up()
            stack.callback(self.stop)
            self.start()
            self.push(stack.pop_all())
        return self

    def write(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o644)
        return self.folder / name

    def spawn(self, *command):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, **_AS_OWNER
            )
        wait_until(self.answers, 60)

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False

    def connect(self, **options):
        return psycopg.connect(self.url, autocommit=True, prepare_threshold=None, **options)

    def sql(self, statement, *values):
        """Runs it as the superuser, on a new connection, and gives its rows if it has any."""
        with self.connect() as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None


class PostgresServer(_Daemon):
    """`settings` are the server's own. With a `primary`, it is a streaming replica of that.

    It does not sync unless `fsync="on"`, since a kill of the server loses nothing that it wrote.
    """

    def __init__(self, primary=None, **settings):
        super().__init__()
        self.primary = primary
        self.settings = {
            "fsync": "off",
            "shared_buffers": "32MB",
            "max_connections": 200,
        } | settings

    def run(self, program, *arguments):
        command = [require_postgres() / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, **_AS_OWNER)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def set_up(self):
        self.data = self.folder / "data"
        if self.primary:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            self.run("pg_basebackup", "-D", self.data, "-d", self.primary.url, *options)
            return
        login = ["-U", ADMIN, "--pwfile", self.write("password", PASSWORD)]
        options = ["--no-sync", "--encoding=UTF8", "--locale=C"]
        # A password that is stored as MD5 is checked at once, where SCRAM takes milliseconds.
        self.run("initdb", "-D", self.data, "--auth=md5", *login, *options)

    def start(self):
        place = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{key}={value}" for key, value in (self.settings | place).items()]
        self.spawn(require_postgres() / "postgres", "-D", self.data, *options)

    def stop(self):
        """What `pg_ctl stop -m immediate` does: no checkpoint, and unwritten log is lost."""
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    @contextmanager
    def frozen(self):
        """Its sockets stay open, and nothing answers."""
        others = self.sql("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
        with ExitStack() as thaw:
            for pid in (self.process.pid, *(pid for (pid,) in others)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
                    thaw.callback(_resume, pid)
            yield

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def dump(self, *options):
        """Plain SQL, without the comments and psql commands that differ from run to run."""
        lines = self.run("pg_dump", "-d", self.url, "--inserts", *options).splitlines()
        return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))

    def clone_operation(self, schema, name, count, chars=32):
        """Fills a journal in bulk, with copies of one operation under scattered names."""
        new_name = f"convert_to(rpad(md5('{name}' || number), {chars}), 'UTF8')"
        for table in (f"{schema}.operations", f"{schema}.events"):
            with self.connect() as connection:
                columns = connection.execute(f"SELECT * FROM {table} LIMIT 0").description
                rest = ", ".join(column.name for column in columns[1:])
                connection.execute(
                    f"INSERT INTO {table} SELECT {new_name}, {rest} "
                    f"FROM {table}, generate_series(1, {count}) number WHERE name = '{name}'"
                )

    def new_database(self):
        """The URL of an empty database, for a journal that has the default schema."""
        name = new_schema()
        self.sql(f"CREATE DATABASE {name}")
        return url_at(self.port, database=name)

    def new_role(self, **defaults):
        """The name and URL of a role that has no rights, and these settings as its defaults."""
        name = f"role_{secrets.token_hex(6)}"
        self.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
        for key, value in defaults.items():
            self.sql(f"ALTER ROLE {name} SET {key} = '{value}'")
        return name, url_at(self.port, name)


class PgBouncer(_Daemon):
    """In transaction mode, with few server connections, which it hands out in turn."""

    def __init__(self, server, **settings):
        super().__init__()
        self.server, self.settings = server, settings

    def set_up(self):
        users = self.write("users", f'"{ADMIN}" "{PASSWORD}"\n')
        settings = [
            "[databases]",
            f"* = host={HOST} port={self.server.port}",
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = md5",
            f"auth_file = {users}",
            "pool_mode = transaction",
            "default_pool_size = 3",
            "server_round_robin = 1",
            *(f"{key} = {value}" for key, value in self.settings.items()),
        ]
        self.write("pgbouncer.ini", "\n".join(settings))

    def start(self):
        self.spawn(require_program("pgbouncer"), self.folder / "pgbouncer.ini")

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
