"""Five real HTTP clients behind one face, so that each program of the corpus runs on all of them.

Programs are written as coroutines. On a sync client they never suspend, and run with no loop.
"""

import http.client
import json
import socket
import urllib.error
import urllib.parse
import urllib.request
from contextlib import asynccontextmanager

import aiohttp
import httpx
import requests

from recovery_evidence.adapters import aiohttp as aiohttp_adapter
from recovery_evidence.adapters import httpx as httpx_adapter
from recovery_evidence.adapters import requests as requests_adapter
from recovery_evidence.recording import current_attempt, manual


class BadStatus(Exception):
    def __init__(self, status):
        self.status = status


def run_without_loop(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a sync client suspended its program")


class Client:
    is_async = False

    def __init__(self, service, timeout):
        self.url, self.order, self.timeout = service.url, service.name, timeout

    async def send(self, method, path, headers=None, **fields):
        """Gives the answer's JSON, or raises `BadStatus` or one of `errors`."""
        body = json.dumps(fields).encode() if fields else None
        return await self.send_bytes(method, path, body, headers)

    async def send_bytes(self, method, path, body, headers=None):
        status, text = await self.exchange(method, self.url + path, headers or {}, body)
        if status >= 400:
            raise BadStatus(status)
        return json.loads(text)

    async def charge(self, headers=None, **fields):
        return await self.send("POST", "/charges", headers, order=self.order, **fields)

    async def is_charged(self):
        return await self.send("GET", f"/charges?order={self.order}")

    def adapt(self, function):
        """The coroutine function in the form that a user of this client would have written."""
        if self.is_async:
            return function
        return lambda *arguments: run_without_loop(function(*arguments))

    async def call(self, function):
        return await function() if self.is_async else function()


class Httpx(Client):
    errors = (httpx.TransportError, BadStatus)
    timeouts = httpx.TimeoutException

    @asynccontextmanager
    async def opened(self):
        with httpx.Client(timeout=self.timeout, verify=False, trust_env=False) as self.client:
            yield self

    async def exchange(self, method, url, headers, body):
        response = self.client.request(method, url, headers=headers, content=body)
        return response.status_code, response.text

    def was_refused(self, error):
        return isinstance(error, httpx.ConnectError)

    def watcher(self):
        return httpx_adapter.watch(self.client)


class AsyncHttpx(Httpx):
    is_async = True

    @asynccontextmanager
    async def opened(self):
        options = {"timeout": self.timeout, "verify": False, "trust_env": False}
        async with httpx.AsyncClient(**options) as self.client:
            yield self

    async def exchange(self, method, url, headers, body):
        response = await self.client.request(method, url, headers=headers, content=body)
        return response.status_code, response.text


class Requests(Client):
    errors = (requests.RequestException, BadStatus)
    timeouts = requests.Timeout

    @asynccontextmanager
    async def opened(self):
        with requests.Session() as self.session:
            self.session.trust_env = False
            yield self

    async def exchange(self, method, url, headers, body):
        response = self.session.request(
            method, url, headers=headers, data=body, timeout=self.timeout
        )
        return response.status_code, response.text

    def was_refused(self, error):
        return "Connection refused" in str(error)

    def watcher(self):
        return requests_adapter.watch(self.session)


class Aiohttp(Client):
    is_async = True
    errors = (aiohttp.ClientError, TimeoutError, BadStatus)
    timeouts = TimeoutError

    @asynccontextmanager
    async def opened(self):
        timeout = aiohttp.ClientTimeout(sock_read=self.timeout)
        async with aiohttp.ClientSession(timeout=timeout) as self.session:
            yield self

    async def exchange(self, method, url, headers, body):
        async with self.session.request(method, url, headers=headers, data=body) as response:
            return response.status, await response.read()

    def was_refused(self, error):
        return isinstance(error, aiohttp.ClientConnectorError)

    def watcher(self):
        return aiohttp_adapter.watch(self.session)


class Urllib(Client):
    """It has no adapter, so it marks by hand once a program has asked for its watcher."""

    errors = (OSError, http.client.HTTPException, BadStatus)
    timeouts = TimeoutError
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    marks = False

    @asynccontextmanager
    async def opened(self):
        yield self

    async def exchange(self, method, url, headers, body):
        if self.marks and (attempt := current_attempt()):
            attempt.begin_effect()
        request = urllib.request.Request(url, body, headers, method=method)
        try:
            response = self.opener.open(request, timeout=self.timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read()

    def was_refused(self, error):
        return isinstance(getattr(error, "reason", None), ConnectionRefusedError)

    def watcher(self):
        self.marks = True
        return manual


class BareSocket(Urllib):
    """No attempt sees what it sends, so the marks are left to the program."""

    async def exchange(self, method, url, headers, body):
        parts, body = urllib.parse.urlsplit(url), body or b""
        head = (
            f"{method} {parts.path} HTTP/1.1\r\nHost: bank\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with socket.create_connection((parts.hostname, parts.port), self.timeout) as connection:
            connection.sendall(head.encode() + body)
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                return response.status, response.read()

    def was_refused(self, error):
        return isinstance(error, ConnectionRefusedError)


CLIENTS = {
    "httpx": Httpx,
    "requests": Requests,
    "aiohttp": Aiohttp,
    "urllib": Urllib,
    "async httpx": AsyncHttpx,
}
