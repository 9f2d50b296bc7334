"""Runs a function as an operation's work, whatever it raises, and says how that ended."""

import zlib
from typing import NamedTuple

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import (
    AttemptSealedError,
    MemoryJournal,
    OperationState,
    manual,
    require_attempt,
)
from tests.support.journals import COMPLETED, QUARANTINED

WATCHERS = {"no watcher": (), "watched_clients": (watched_clients,), "manual": (manual,)}
DONE, REFUSED = (COMPLETED, None), (QUARANTINED, AttemptSealedError)


class Ending(NamedTuple):
    state: OperationState
    error: type | None


def deliver(work, *watchers, times=1, between=lambda: None, journal=None, **options):
    """Under `once`, as a queue would. The error is the first delivery's."""
    journal, errors = journal or MemoryJournal(), []

    @journal.once(lambda: "work", *watchers, **options)
    def function() -> None:
        work()

    for _ in range(times):
        errors.append(error_of(function))
        between()
    return Ending(journal.operation("work").state, errors[0])


def in_a_block(work, *watchers):
    operation = MemoryJournal().operation("work")

    def block():
        with operation.attempt(*watchers):
            work()

    error = error_of(block)
    return Ending(operation.state, error)


def error_of(function):
    try:
        function()
    except AssertionError:
        raise
    except Exception as error:
        return type(error)


def rotate(choices, name):
    """One of the choices, which is always the same for one name."""
    return list(choices)[zlib.crc32(name.encode()) % len(choices)]


def any_way(name):
    """For a rule that holds under each watcher, in `once` and in a block. It takes turns."""
    gate, watcher = rotate([deliver, in_a_block], name[::-1]), rotate(WATCHERS, name)
    print(f"This test runs {gate.__name__} with {watcher}.")

    def run(work, *more):
        def marked():
            if watcher == "manual":
                require_attempt().begin_effect()
            work()

        return gate(marked, *WATCHERS[watcher], *more)

    return run


def leave_one_quick(item, fixtures):
    """Of the tests that differ only in their client or their journal, all but one are `large`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for fixture, names in fixtures.items():
        name = parameters.get(fixture)
        if name in list(names) and name != rotate(names, item.name.replace(name, "")):
            item.add_marker("large")


def script(client, server, *steps):
    """Each step is a method, a path and perhaps a body. A client's own errors are swallowed."""

    def work():
        for method, path, *body in map(str.split, steps):
            client.swallow(method, server.url + path, "".join(body).encode())

    return work


def then_fail(function, *arguments):
    def work():
        function(*arguments)
        raise KeyError

    return work
