"""The HTTP clients behind one synchronous face.

`auth=True` adds a flow that sends the request again after a 401. `one_connection=True` limits the
pool, and `hold` then occupies it.
"""

import asyncio
import contextvars
import http.client
import tempfile
import urllib.request
from contextlib import ExitStack, closing

import aiohttp
import httpx
import httpx2
import requests
import urllib3

from recovery_evidence.adapters import aiohttp as aiohttp_adapter
from recovery_evidence.adapters import httpx as httpx_adapter
from recovery_evidence.adapters import requests as requests_adapter
from tests.support.fault_server import authority, client_tls

PATIENT_SECONDS = 20
SECRET = {"Authorization": "Bearer s3cret"}


def status_of(response):
    return getattr(response, "status_code", None) or response.status


def is_429(response):
    return status_of(response) == 429


class Client(ExitStack):
    timeout = PATIENT_SECONDS
    follows_redirects = True

    def watch(self, **hooks):
        return self.adapter.watch(self.raw, **hooks)

    def set_header(self, name, value):
        self.raw.headers[name] = value

    def swallow(self, method, url, body=b"s3cret"):
        """Sends, and gives the client's error in place of raising it."""
        try:
            self.send(method, url, body)
        except self.errors as error:
            return error


class AsyncClient(Client):
    def __init__(self):
        super().__init__()
        self.runner = self.enter_context(asyncio.Runner())

    def run(self, coroutine):
        return self.runner.run(coroutine, context=contextvars.copy_context())

    def send(self, method, url, body=b"s3cret"):
        return self.run(self.asend(method, url, body))


async def as_async(chunks):
    for chunk in chunks:
        yield chunk


class SecondTry(httpx.Auth, httpx2.Auth):
    def auth_flow(self, request):
        if (yield request).status_code == 401:
            yield type(request)(request.method, request.url, content=request.content)


def httpx_options(proxy=None, auth=False, one_connection=False, library=httpx):
    return {
        "proxy": proxy,
        "auth": SecondTry() if auth else None,
        "limits": library.Limits(max_connections=1 if one_connection else 200),
        "verify": client_tls(),
        "follow_redirects": True,
        "trust_env": False,
        "headers": SECRET,
    }


class Httpx(Client):
    adapter, errors, library = httpx_adapter, httpx.HTTPError, httpx

    def __init__(self, **options):
        super().__init__()
        options = httpx_options(library=self.library, **options)
        self.raw = self.enter_context(self.library.Client(**options))

    def send(self, method, url, body=b"s3cret"):
        options = {"timeout": self.timeout, "follow_redirects": self.follows_redirects}
        self.raw.request(method, url, content=body, **options).raise_for_status()

    def hold(self, url):
        return self.raw.send(self.raw.build_request("GET", url), stream=True).close

    def add_hook(self, seen):
        self.raw.event_hooks["response"].append(lambda _: seen.append("hook"))


class AsyncHttpx(AsyncClient):
    adapter, errors, library = httpx_adapter, httpx.HTTPError, httpx

    def __init__(self, **options):
        super().__init__()
        self.raw = self.library.AsyncClient(**httpx_options(library=self.library, **options))
        self.callback(lambda: self.run(self.raw.aclose()))

    async def asend(self, method, url, body=b"s3cret"):
        content = body if isinstance(body, bytes) else as_async(body)
        options = {"timeout": self.timeout, "follow_redirects": self.follows_redirects}
        response = await self.raw.request(method, url, content=content, **options)
        response.raise_for_status()

    def hold(self, url):
        response = self.run(self.raw.send(self.raw.build_request("GET", url), stream=True))
        return lambda: self.run(response.aclose())

    def add_hook(self, seen):
        async def hook(_):
            seen.append("hook")

        self.raw.event_hooks["response"].append(hook)


class Httpx2(Httpx):
    errors, library = httpx2.HTTPError, httpx2


class AsyncHttpx2(AsyncHttpx):
    errors, library = httpx2.HTTPError, httpx2


class ImpatientPool(urllib3.HTTPConnectionPool):
    """requests has no setting for a pool timeout."""

    def _get_conn(self, timeout=None):
        return super()._get_conn(0.1)


def second_try(response, **options):
    if response.status_code != 401:
        return response
    response.close()
    return response.connection.send(response.request.copy(), **options)


class Requests(Client):
    adapter = requests_adapter
    errors = (requests.RequestException, urllib3.exceptions.EmptyPoolError)

    def __init__(self, proxy=None, auth=False, one_connection=False):
        super().__init__()
        self.raw = self.enter_context(requests.Session())
        self.raw.trust_env = False
        self.raw.headers.update(SECRET)
        self.raw.verify = f"{self.enter_context(tempfile.TemporaryDirectory())}/ca.pem"
        authority().cert_pem.write_to_path(self.raw.verify)
        self.raw.proxies = {"all": proxy} if proxy else {}
        if auth:
            self.raw.hooks["response"].append(second_try)
        if one_connection:
            adapter = requests.adapters.HTTPAdapter(pool_maxsize=1, pool_block=True)
            adapter.poolmanager.pool_classes_by_scheme = {"http": ImpatientPool}
            self.raw.mount("http://", adapter)

    def send(self, method, url, body=b"s3cret"):
        options = {"timeout": self.timeout, "allow_redirects": self.follows_redirects}
        self.raw.request(method, url, data=body, **options).raise_for_status()

    def hold(self, url):
        return self.raw.get(url, stream=True).close

    def add_hook(self, seen):
        self.raw.hooks["response"].append(lambda _, **__: seen.append("hook"))


async def second_try_middleware(request, handler):
    response = await handler(request)
    if response.status != 401:
        return response
    response.close()
    return await handler(request)


class Aiohttp(AsyncClient):
    adapter, errors = aiohttp_adapter, (aiohttp.ClientError, TimeoutError)

    def __init__(self, proxy=None, auth=False, one_connection=False, middlewares=()):
        super().__init__()

        async def make():
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=client_tls(), limit=int(one_connection)),
                proxy=proxy,
                middlewares=[second_try_middleware] if auth else middlewares,
                raise_for_status=True,
                headers=SECRET,
            )

        self.raw = self.run(make())
        self.callback(lambda: self.run(self.raw.close()))

    async def asend(self, method, url, body=b"s3cret", **options):
        data = body if isinstance(body, bytes) else as_async(body)
        timeout = aiohttp.ClientTimeout(total=self.timeout)
        options["allow_redirects"] = self.follows_redirects
        async with self.raw.request(method, url, data=data, timeout=timeout, **options) as response:
            await response.read()

    def hold(self, url):
        async def get():
            return await self.raw.get(url)

        return self.run(get()).close

    def add_hook(self, seen):
        async def hook(*_):
            seen.append("hook")

        config = aiohttp.TraceConfig()
        config.on_request_end.append(hook)
        config.freeze()
        self.raw.trace_configs.append(config)


class StatusError(OSError):
    pass


class Urllib3(Client):
    """It keeps its default retries, which resend a PUT."""

    errors = (urllib3.exceptions.HTTPError, StatusError)

    def __init__(self):
        super().__init__()
        self.raw = self.enter_context(urllib3.PoolManager(ssl_context=client_tls()))
        self.set_header("Authorization", SECRET["Authorization"])

    def send(self, method, url, body=b"s3cret"):
        options = {"timeout": self.timeout, "redirect": self.follows_redirects}
        if (status := self.raw.request(method, url, body=body or None, **options).status) >= 300:
            raise StatusError(status)


class Urllib(Client):
    errors = (OSError, http.client.HTTPException)

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments):
            return super().redirect_request(*arguments) if self.client.follows_redirects else None

    def __init__(self):
        super().__init__()
        self.headers, redirects = dict(SECRET), self.Redirects()
        redirects.client = self
        tls = urllib.request.HTTPSHandler(context=client_tls())
        self.raw = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls, redirects)

    def set_header(self, name, value):
        self.headers[name] = value

    def send(self, method, url, body=b"s3cret"):
        request = urllib.request.Request(url, body or None, self.headers, method=method)
        with self.raw.open(request, timeout=self.timeout) as response:
            response.read()


def through_http_client(url):
    with closing(http.client.HTTPConnection(url.split("/")[2])) as connection:
        connection.putrequest("POST", "/")
        connection.endheaders()
        connection.getresponse().read()


# Those that have an adapter's `watch`.
CLIENTS = {
    "httpx": Httpx,
    "async httpx": AsyncHttpx,
    "httpx2": Httpx2,
    "async httpx2": AsyncHttpx2,
    "requests": Requests,
    "aiohttp": Aiohttp,
}
ALL_CLIENTS = CLIENTS | {"urllib3": Urllib3, "urllib": Urllib}
