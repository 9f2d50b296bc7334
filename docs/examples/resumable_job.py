"""A job that is killed at random moments, and started again until it delivers its result.

The job asks a service for the sum of 16 numbers, by halves. The service bills for each addition.
The job keeps no checkpoint: each addition is a `once` step, so a new run replays those that are
done. The counts at the end are the service's own.
"""

import collections
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

from recovery_evidence.recording import (
    AttemptInProgressError,
    Found,
    SqliteJournal,
    manual,
    require_attempt,
)


def job(journal, port):
    def call(path, **fields):
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("POST", path, json.dumps(fields))
        return json.load(connection.getresponse())

    def find(held, step, left, right):
        result = call("/find", step=step)
        return None if result is None else Found(result)

    def void(held, step, left, right):
        return call("/void", reference=held.reference)

    @journal.once("sum-{step}", manual, intent="{left} {right}", lease=0.2, find=find, void=void)
    def add(step: str, left: int, right: int) -> int:
        attempt = require_attempt()
        reference = attempt.reference  # read before the mark, and sent, so that it can be voided
        attempt.begin_effect()
        return call("/add", step=step, reference=reference, numbers=[left, right])

    def total(first, last):
        if first == last:
            return first
        middle = (first + last) // 2
        return add(f"{first}-{last}", total(first, middle), total(middle + 1, last))

    while True:
        try:
            return total(1, 16)
        except AttemptInProgressError as refusal:  # a killed run still holds a step's lease
            time.sleep(refusal.retry_after)


# The rest is the service, and the code that kills the job.


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        if body := self.rfile.read(int(self.headers.get("Content-Length", 0))):
            time.sleep(0.005)  # time enough to be killed in the middle of an exchange
            answer = self.server.answer(self.path, **json.loads(body))
            time.sleep(0.005)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())


class Server(HTTPServer):
    def __init__(self, luck):
        super().__init__(("127.0.0.1", 0), Service)
        self.luck, self.client = luck, None
        self.bills, self.results, self.voided = collections.Counter(), {}, set()
        self.delayed = []

    def answer(self, path, step=None, reference=None, numbers=None):
        if path == "/find":
            return self.results.get(step)
        if path == "/void":
            self.voided.add(reference)
            return True
        if self.luck.random() < 0.2:  # the job dies, and its request is held up on the way
            self.client.kill()
            return self.delayed.append((step, reference, numbers))
        while self.delayed:
            self.add(*self.delayed.pop())
        return self.add(step, reference, numbers)

    def add(self, step, reference, numbers):
        if reference not in self.voided:
            self.bills[step] += 1
            self.results[step] = sum(numbers)
        return self.results.get(step)

    def handle_error(self, *_):
        """A killed job cannot take its answer."""


def main(folder, luck):
    server, kills = Server(luck), 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    command = [sys.executable, __file__, "job", f"{folder}/job.db", str(server.server_port)]
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server.client:
            server.client.stdout.readline()  # it has started
            time.sleep(luck.uniform(0, 0.1 + 0.03 * kills))
            server.client.kill()
            result = server.client.stdout.read()
        if result:
            break
        if server.client.returncode != -9:
            sys.exit("the job failed by itself")
        kills += 1
    print(f"kills: {kills}\nresult: {result.strip()}")
    print(f"steps: {len(server.bills)}\nbills: {server.bills.total()}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["job"]:
        print("started", flush=True)
        print(job(SqliteJournal(sys.argv[2]), int(sys.argv[3])), flush=True)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch, random.Random(sys.argv[1] if sys.argv[1:] else None))
