"""Keeps a process on loopback. Python imports this at start-up if its folder is on PYTHONPATH.

It imports nothing at first, since some tests list the modules that a process has loaded.
"""

import sys

LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")


def is_local(host):
    host = host.decode("latin-1") if isinstance(host, bytes) else host
    if host in (None, "", "localhost", "::1", "::", "0.0.0.0"):
        return True
    parts = str(host).removeprefix("::ffff:").split(".")
    return len(parts) == 4 and parts[0] == "127" and all(map(str.isdigit, parts))


def refuse_other_hosts(event, arguments):
    if event in LOOK_UPS and not is_local(arguments[0]):
        from _socket import EAI_NONAME, gaierror

        raise gaierror(EAI_NONAME, f"tests resolve loopback only, not {arguments[0]!r}")
    # The address of a Unix socket is no tuple.
    if event in SENDS and isinstance(arguments[1], tuple) and not is_local(arguments[1][0]):
        from errno import ENETUNREACH

        raise OSError(ENETUNREACH, f"tests connect to loopback only, not {arguments[1]!r}")


sys.addaudithook(refuse_other_hosts)
