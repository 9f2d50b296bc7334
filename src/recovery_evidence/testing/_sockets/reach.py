"""How `run` reaches the check: its address, and the names that lead there."""

import re
from collections.abc import Iterable

import attrs

from ..._util.bounds import MAX_HOSTS
from ..._util.checks import check_type, wrong_type

_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{0,62}")


@attrs.frozen(kw_only=True)
class Reach:
    hosts: tuple[str, ...] = ()
    scheme: str | None = None  # None for `check_tcp`, whose relay leaves TLS to the two ends
    server: tuple[str, int] | None = None  # the server behind that relay

    def url(self, address: tuple[str, int]) -> str:
        return "{}://{}:{}".format(self.scheme, *address)

    def lists(self, host: object) -> bool:
        return as_name(host) in self.hosts


def as_name(host: object) -> str:
    text = host.decode("latin-1") if isinstance(host, bytes | bytearray) else str(host or "")
    return text.lower().removesuffix(".")


def http_reach(hosts: Iterable[str], *, tls: bool) -> Reach:
    check_type("tls", tls, bool)
    if isinstance(hosts, str | bytes) or not isinstance(hosts, Iterable):
        wrong_type("hosts", hosts, "a list of names")
    names: list[str] = []
    for host in hosts:
        check_type("each of hosts", host, str)
        names.append(name := as_name(host))
        if name == "localhost" or not _NAME.fullmatch(name):
            raise ValueError(
                "hosts: expected names in ASCII, such as 'api.bank.example', with no scheme or "
                "port. An IP address and localhost cannot be redirected."
            )
        if len(names) > MAX_HOSTS:
            raise ValueError(f"hosts: expected at most {MAX_HOSTS} names")
    return Reach(hosts=tuple(names), scheme="https" if tls else "http")
