"""Where a server is. Nothing that leaves here as a message can hold the password."""

import re
import socket
from contextlib import suppress
from urllib.parse import quote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ...._util.bounds import MAX_URL_CHARS
from ...._util.checks import check_text

# libpq would read the rest of a password with a bare "@" or "/" as the host or the database.
_URL = re.compile(r"postgres(ql)?://([^@/?\0]*@)?[^@\0]*")


class Address:
    """A parsed URL. Its `str` shows only the user, the hosts and the database."""

    def __init__(self, url: str) -> None:
        check_text("url", url, MAX_URL_CHARS)
        self._settings = _parse(url)
        self._hosts = self._settings.get("host", "").split(",")
        ports = self._settings.get("port", "").split(",")
        self._ports = ports * len(self._hosts) if len(ports) == 1 else ports

    def __str__(self) -> str:
        user, database = (quote(self._settings.get(key, ""), safe="") for key in ("user", "dbname"))
        hosts = ",".join(map(_as_in_url, self._hosts, self._ports))
        return f"postgresql://{user}{'@' if user else ''}{hosts}/{database}"

    def candidates(self) -> list[bytes]:
        """libpq's settings for each address to try, in order.

        libpq could go through them itself, but it would look names up while holding the
        interpreter's lock, and would never move on from a host that stays silent.
        """
        settings = {"fallback_application_name": "recovery-evidence", **self._settings}
        settings["client_encoding"] = "UTF8"
        places: list[dict[str, str]] = [{}]
        if "hostaddr" not in settings and len(self._hosts) == len(self._ports):
            places = [
                {key: value for key, value in place.items() if value}
                for host, port in zip(self._hosts, self._ports, strict=True)
                for ip in _look_up(host)
                for place in [{"host": host, "port": port, "hostaddr": ip}]
            ]
            settings = {key: settings[key] for key in settings.keys() - {"host", "port"}}
        if len(self._hosts) > 1 or "," in settings.get("hostaddr", ""):
            settings["target_session_attrs"] = "read-write"  # a standby's answers may be stale
        return [make_conninfo("", **settings, **place).encode() for place in places]


def _parse(url: str) -> dict[str, str]:
    # libpq's own complaint quotes the URL, so it is not even kept as the error's context.
    with suppress(ProgrammingError, UnicodeError):
        if _URL.fullmatch(url):
            settings = {key: str(value) for key, value in conninfo_to_dict(url).items()}
            # An "&" in the place of "?" leaves the options in a part that messages show.
            shown = " ".join(settings.get(key, "") for key in ("user", "host", "dbname"))
            if re.fullmatch(r"[0-9,]*", settings.get("port", "")) and "password=" not in shown:
                return settings
    raise ValueError(
        "url: expected postgresql://user:password@host:port/database?option=value, "
        "with libpq's options, and with any @, /, ? or % inside a part percent-encoded"
    )


def _as_in_url(host: str, port: str) -> str:
    host = f"[{host}]" if ":" in host else quote(host, safe="")
    return f"{host}:{port}" if port else host


def _look_up(host: str) -> list[str]:
    if not host or host.startswith(("/", "@")):  # a Unix socket, or libpq's default
        return [""]
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (socket.gaierror, UnicodeError):
        return []
