"""Stands between this process and the network during a check.

It refuses single connections to the check. A server cannot do that: it never sees a connection that
it refuses, so it would not know when to let the retry in. With `hosts`, it also leads those names
to the check, and closes the other ways out. That holds for every thread, since a client may send
from one that was there before.
"""

import _socket
import asyncio
import errno
import importlib
import ipaddress
import os
import re
import socket
import ssl
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import urlsplit

from .call import Running
from .listener import HOST
from .patches import Patches, loaded_modules, rebind
from .reach import Reach, as_name
from .text import printable

# What the listed names resolve to. Some clients take only the address from a look-up, and not the
# port, so it has to be an address by which `connect` can tell that the check is meant.
_LISTED = "127.82.69.1"
_INTERNET = (socket.AF_INET, socket.AF_INET6)

_TO_A_PROXY = re.compile(rb"(CONNECT |[A-Z]+ https?://)\S+ HTTP/1")
_NO_PROXY = "With hosts=, run cannot use a proxy. Make the client inside run, or with none."

_Function = Callable[..., Any]


class Network:
    def __init__(
        self, reach: Reach, address: tuple[str, int], running: Running, patches: Patches
    ) -> None:
        self._reach = reach
        self._address = address
        self._running = running
        self._proxy_ports: set[int] = set()

        patches.wrap(socket.socket, "connect connect_ex", self._connect)
        with suppress(ImportError):
            # uvloop connects in C, past these wrappers. So a loop that is made during the check is
            # asyncio's own, and an older one may not connect.
            uvloop = importlib.import_module("uvloop")
            ways_out = "getaddrinfo create_connection sock_connect create_datagram_endpoint"
            patches.wrap(uvloop.Loop, ways_out, self._use_uvloop)
            patches.replace(uvloop, "Loop", asyncio.SelectorEventLoop)
        if reach.hosts:
            self._close_other_ways(patches)

    def _close_other_ways(self, patches: Patches) -> None:
        # A proxy on loopback would pass requests on. A client may have read its address already.
        for scheme, url in urllib.request.getproxies().items():
            if scheme != "no":
                port = urlsplit(url if "//" in url else f"//{url}").port
                self._proxy_ports |= {port} if port else {80, 443, 1080}
        for name in ("no_proxy", "NO_PROXY"):
            patches.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, "*")
        patches.wrap(socket.socket, "send sendall sendto sendmsg sendfile", self._send)
        patches.wrap(ssl.SSLSocket, "send write", self._send)
        patches.wrap(subprocess.Popen, "__init__", self._start_program)

        pairs = patches.wrap(
            os, "system posix_spawn posix_spawnp execv execve", self._start_program
        )
        if sys.platform != "win32":  # multiprocessing starts its programs with this
            forker = importlib.import_module("_posixsubprocess")
            pairs += patches.wrap(forker, "fork_exec", self._start_program)
        for module in (socket, _socket):
            pairs += patches.wrap(
                module, "getaddrinfo gethostbyname gethostbyname_ex", self._look_up
            )
            pairs += patches.wrap(module, "gethostbyaddr", self._look_up_address)
        patches.callback(lambda: rebind(loaded_modules().values(), [(b, a) for a, b in pairs]))
        rebind(loaded_modules().values(), pairs)

    def _connect(self, connect: _Function, connection: socket.socket, address: Any) -> Any:
        self._running.ports.pop(connection.fileno(), None)
        if connection.family not in _INTERNET or not isinstance(address, tuple):
            return connect(connection, address)
        # Given a name, `connect` would look it up in C.
        if self._reach.lists(address[0]) or (self._reach.hosts and address[0] == _LISTED):
            address = self._address
        host, port, call = as_name(address[0]), address[1], self._running.call
        if host in (HOST, "localhost") and port == self._address[1]:
            if call and not call.admits():
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
            try:
                return connect(connection, address)
            finally:  # a socket that does not block raises, and goes on connecting
                self._running.ports[connection.fileno()] = connection.getsockname()[1]
        server = self._reach.server
        if call and server and port == server[1] and self._running.has_this_thread():
            call.halt(
                "run went around the relay, and connected to your server's own port, where no "
                "fault can strike. Some clients learn that address from the server. Make this one "
                "keep to service.address, as pymongo does with directConnection=True."
            )
        if self._reach.hosts:
            self._check_destination(address)
        return connect(connection, address)

    def _send(self, send: _Function, connection: socket.socket, *args: Any, **options: Any) -> Any:
        """A client may hold a connection from before the check. A datagram needs none."""
        if connection.family in _INTERNET:
            destinations = [each for each in args[1:] if isinstance(each, tuple)]
            with suppress(OSError):
                destinations.append(connection.getpeername())
            for each in destinations:
                self._check_destination(each)
            if args and isinstance(args[0], (bytes, memoryview)) and _TO_A_PROXY.match(args[0]):
                self._refuse(PermissionError, _NO_PROXY)
        return send(connection, *args, **options)

    def _check_destination(self, address: tuple[Any, ...]) -> None:
        host, port = as_name(address[0]), address[1]
        if not _is_this_machine(host):
            self._refuse(PermissionError, _not_listed(host))
        if port == 53:  # a name server on loopback would pass the question on
            self._refuse(PermissionError, "With hosts=, run cannot ask a name server.")
        if port in self._proxy_ports:
            self._refuse(PermissionError, _NO_PROXY)

    def _look_up(self, look_up: _Function, host: Any, *args: Any, **options: Any) -> Any:
        name = as_name(host)
        if self._reach.lists(name):
            host = _LISTED
        elif not (_is_this_machine(name) or _as_address(name)):
            self._refuse(socket.gaierror, _not_listed(name), socket.EAI_NONAME)
        return look_up(host, *args, **options)

    def _look_up_address(self, look_up: _Function, host: Any) -> NoReturn:
        """`getfqdn` asks this about the machine itself, and does without an answer."""
        raise socket.herror(errno.EPERM, "check_http: with hosts=, no address is looked up")

    def _start_program(self, start: _Function, *args: Any, **options: Any) -> NoReturn:
        advice = "With hosts=, run cannot start a program, which would reach the real hosts."
        self._refuse(PermissionError, advice)

    def _use_uvloop(self, method: _Function, loop: object, *args: Any, **options: Any) -> Any:
        if self._reach.hosts or self._address[1] in (*args, options.get("port")):
            advice = (
                "The check cannot see what a uvloop from before it sends. Make the loop in run."
            )
            self._refuse(PermissionError, advice)
        return method(loop, *args, **options)

    def _refuse(self, error: type[OSError], advice: str, code: int = errno.EPERM) -> NoReturn:
        if call := self._running.call:
            call.note_refusal(advice, self._running.works_in_this_thread())
        raise error(code, advice)


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def _not_listed(host: str) -> str:
    return f"{printable(host)} is not in hosts=, so run cannot reach it."


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_this_machine(host: str) -> bool:
    address = _as_address(host)
    return address.is_loopback or address.is_unspecified if address else host in ("", "localhost")
