"""How a PostgreSQL journal bears far more callers than it has connections.

Run `python -m tests.benchmarks.postgres_load`. It starts a server on loopback, behind a relay that
adds 20 ms to each round trip. `--share 0.1` runs it with a tenth of the threads and tasks.
"""

import argparse
import asyncio
import collections
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from recovery_evidence.recording import JournalError, OperationState, PostgresJournal
from tests.support.fault_server import HOST
from tests.support.forks import FORK
from tests.support.postgres import PostgresServer, new_schema, url_at

ROUND_TRIP_SECONDS = 0.020
ROUND_TRIPS_PER_CALL = 3
CALLS_PER_THREAD = 10


@contextmanager
def slow_relay(server):
    """Gives a URL that leads to the server through another process, which delays each reply."""

    async def pass_on(reader, writer, delay):
        later = asyncio.get_running_loop().call_later
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                later(delay, writer.write, data)
        later(delay, writer.close)

    async def connect(from_client, to_client):
        from_server, to_server = await asyncio.open_connection(HOST, server.port)
        await asyncio.gather(
            pass_on(from_client, to_server, 0), pass_on(from_server, to_client, ROUND_TRIP_SECONDS)
        )

    async def serve():
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    with socket.create_server((HOST, 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        relay = FORK.Process(target=lambda: asyncio.run(serve()))
        relay.start()
        try:
            yield url_at(listener.getsockname()[1])
        finally:
            relay.kill()
            relay.join()


def report(title, figures, is_met):
    print(f"{title}: {figures}  {'ok' if is_met else 'MISSED'}", flush=True)


def threads(url, share):
    count, connections = round(200 * share), 16
    journal = PostgresJournal(url, schema=new_schema(), connections=connections)
    barrier, seconds, errors = threading.Barrier(count, timeout=120), [], []

    @journal.once(lambda name: name)
    def charge(name: str) -> str:
        return name

    def work(thread):
        charge(f"{thread} connects")
        barrier.wait()
        began = time.monotonic()
        for number in range(CALLS_PER_THREAD):
            before = time.monotonic()
            try:
                charge(f"{thread}-{number}")
            except JournalError as error:
                errors.append(error)
            seconds.append(time.monotonic() - before)
        return began, time.monotonic()

    with journal, ThreadPoolExecutor(count) as pool:
        began, ended = zip(*pool.map(work, range(count)), strict=True)
    rate = len(seconds) / (max(ended) - min(began))
    allowed = min(count, connections) / (ROUND_TRIPS_PER_CALL * ROUND_TRIP_SECONDS)
    slowest = max(seconds) / statistics.mean(seconds)
    report(
        f"{count} threads on {connections} connections",
        f"{len(errors)} errors, {rate:.0f} calls/s = {rate / allowed:.0%} of what the round trips "
        f"allow (at least 70%), slowest {max(seconds):.2f} s = {slowest:.2f}x the mean (at most 2)",
        not errors and rate >= 0.7 * allowed and slowest <= 2,
    )


def run_tasks(journal, count, lease=None, timeout=None):
    """Starts them all at once. Gives how they ended, and the seconds until the last was back."""

    @journal.once(lambda name: name, lease=lease)
    async def charge(name: str) -> str:
        return name

    async def work(name):
        try:
            async with asyncio.timeout(timeout):
                await charge(name)
        except Exception as error:
            return type(error).__name__
        return "returned"

    async def main():
        return await asyncio.gather(*map(work, map(str, range(count))))

    began = time.monotonic()
    endings = collections.Counter(asyncio.run(main()))
    return dict(endings), time.monotonic() - began


def timeouts(url, share):
    count = round(2000 * share)
    with PostgresJournal(url, schema=new_schema()) as journal:
        endings, seconds = run_tasks(journal, count, timeout=1)
        running = journal.counts()[OperationState.RUNNING]
    report(
        f"{count} tasks under a timeout of 1 s",
        f"{endings}, all back after {seconds:.2f} s (at most 3), {running} left running",
        seconds <= 3 and not running and set(endings) <= {"returned", "TimeoutError"},
    )


def leases(url, share, server):
    """A lease ends only when a rival asks, so this counts the attempts that one could fence."""
    count, schema = round(2000 * share), new_schema()
    with PostgresJournal(url, schema=schema) as journal:
        endings, seconds = run_tasks(journal, count, lease=3)
    [(overdue, longest)] = server.sql(
        f"""SELECT count(*) FILTER (WHERE changed_at - claimed_at >= lease),
        max(changed_at - claimed_at) FROM {schema}.operations"""
    )
    report(
        f"{count} tasks with a lease of 3 s",
        f"{endings} in {seconds:.1f} s, {overdue} outlived their lease, "
        f"the longest attempt took {longest:.2f} s",
        endings == {"returned": count} and not overdue,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0)
    share = parser.parse_args().share
    with PostgresServer(fsync="on") as postgres, slow_relay(postgres) as url:
        threads(url, share)
        timeouts(url, share)
        leases(url, share, postgres)
