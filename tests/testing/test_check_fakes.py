"""How `check_http` treats the caller's fake and hooks."""

import http.client
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest

from recovery_evidence.testing import check_http
from tests.support.checks import failure_of, post, send, twice
from tests.support.fault_server import HOST, Listener

SILENCE = "POST /charges: silence after the commit"
KILL_AFTER = "POST /charges: kill after the commit"


def test_a_provider_function_gets_the_request_and_gives_the_answer():
    def run(service):
        headers = {"X-Token": "hunter2"}
        answers.append(send(service, "PATCH", "/a%20b?c=d", iter([b"one", b"two"]), headers))

    requests, answers = [], []
    only = "PATCH /a%20b: silence after the commit"
    check_http(run, lambda r: requests.append(r) or (201, {"id": 17}), only=only)
    request = requests[-1]
    assert (request.method, request.path, request.query) == ("PATCH", "/a%20b", "c=d")
    assert (request.headers["x-TOKEN"], request.body) == ("hunter2", b"onetwo")
    assert repr(request) == "Request(method='PATCH', path='/a%20b')"
    assert set(answers) == {b'{"id": 17}'}


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        (b"<ok/>", (200, None, b"<ok/>")),
        ((201, b"<ok/>", {"Content-Type": "text/xml"}), (201, "text/xml", b"<ok/>")),
        ((200, 17, {"content-type": "text/x", "Content-Length": "99"}), (200, "text/x", b"17")),
        ((202, [], {"ETag": "1"}), (202, "application/json", b"[]")),
    ],
)
def test_a_provider_function_may_give_bytes_and_headers(given, seen):
    def run(service):
        with urlopen(f"{service.url}/charges", b"17", timeout=20) as response:
            answers.add((response.status, response.getheader("Content-Type"), response.read()))

    answers = set()
    check_http(run, lambda request: given, only="POST /charges: connection refused")
    assert answers == {seen}


class Fake(BaseHTTPRequestHandler):
    """Lives under /api. After some early hints, it redirects each POST to its own address."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.path, self.headers["X-Token"], body))
        self.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" * self.server.hints)
        self.send_response(303)
        self.send_header("Location", self.server.location.format(self.server.server_port))
        self.end_headers()
        self.wfile.write(b"made")

    def log_message(self, *_):
        pass


@pytest.fixture
def fake_in_a_thread():
    with ThreadingHTTPServer((HOST, 0), Fake) as server:
        server.seen, server.location = [], f"http://{HOST}:{{}}/api/receipt"
        server.hints = 2
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_fake_in_another_thread_gets_whole_requests_and_redirects_through_the_check(
    fake_in_a_thread,
):
    def run(service):
        with closing(
            http.client.HTTPConnection(service.url.partition("://")[2], timeout=20)
        ) as client:
            client.request("POST", "/charges?a=b", b"17", {"X-Token": "hunter2"})
            response = client.getresponse()
            assert (response.status, response.read()) == (303, b"made")
            assert response.headers["Location"] == f"{service.url}/receipt"

    url = f"http://{HOST}:{fake_in_a_thread.server_port}/api/"
    assert check_http(run, url, tls=False, only=SILENCE).finished == 0
    assert set(fake_in_a_thread.seen) == {("/api/charges?a=b", "hunter2", b"17")}
    assert "twice" in failure_of(check_http, run, url, tls=False, crashes=True, only=KILL_AFTER)


@pytest.mark.parametrize(
    ("given", "seen"),
    [("/api", "/"), ("/api?paid=1", "/?paid=1"), ("/api/a", "/a"), ("/apiary", "/apiary")],
)
def test_a_redirect_loses_the_fakes_base_path_exactly_if_it_leads_there(
    fake_in_a_thread, given, seen
):
    def run(service):
        with closing(http.client.HTTPConnection(service.url.partition("://")[2])) as client:
            client.request("POST", "/charges", b"17")
            with client.getresponse() as response:
                locations.add(response.headers["Location"])

    fake_in_a_thread.location, locations = given, set()
    url = f"http://{HOST}:{fake_in_a_thread.server_port}/api"
    check_http(run, url, only="POST /charges: connection refused")
    assert locations == {seen}


def test_a_fake_that_gives_interim_answers_alone_meets_a_bound(fake_in_a_thread):
    fake_in_a_thread.hints = 11
    with pytest.raises(http.client.HTTPException, match="more than 10 interim answers"):
        check_http(post, f"http://{HOST}:{fake_in_a_thread.server_port}")


FAKE_PROGRAM = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Fake(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(204)
        self.end_headers()
server = HTTPServer(("127.0.0.1", 0), Fake)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.mark.large
def test_a_fake_in_another_process_sees_the_duplicate_that_is_reported():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", FAKE_PROGRAM], **pipes) as fake:
        try:
            url = f"http://localhost:{fake.stdout.readline().strip()}"
            text = failure_of(check_http, post, url, crashes=True, only=KILL_AFTER)
        finally:
            fake.kill()
        *_, clean, first, second = fake.stdout.read().split()
    assert "committed twice" in text
    assert clean != first == second


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("hook", ["provider", "harmless", "commits"])
def test_an_error_in_the_fake_or_a_hook_comes_out_as_itself(hook, crashes):
    error, calls = ConnectionResetError("from the caller's own code"), []

    def fails_in_the_first_case(argument):
        calls.append(argument)
        if len(calls) > (2 if hook == "commits" else 3):
            raise error
        return 1 if hook == "commits" else None

    with pytest.raises(ConnectionResetError) as caught:
        check_http(twice(post), crashes=crashes, **{hook: fails_in_the_first_case})
    assert caught.value is error


def test_an_error_in_the_fake_comes_out_although_run_then_fails_the_test():
    def run(service):
        try:
            post(service)
        except OSError:
            pytest.fail("the charge failed")

    with pytest.raises(ZeroDivisionError):
        check_http(run, lambda request: 1 / 0)


def test_a_fake_that_is_not_listening_is_an_error_and_no_fault():
    with Listener() as closed, pytest.raises(ConnectionRefusedError) as caught:
        check_http(post, closed.url)
    assert "no answer from the provider" in caught.value.__notes__[0]
