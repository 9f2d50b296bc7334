"""Small programs that charge an order, wrong and right, and the bank that they call.

Each wrong one lists every case that must fail. The lists come from reading the program.
"""

import collections
import json
import uuid
from contextlib import suppress
from dataclasses import dataclass

from recovery_evidence.recording import (
    Found,
    MemoryJournal,
    SqliteJournal,
    manual,
    require_attempt,
)
from tests.testing.corpus_clients import BadStatus

STATUS_BEFORE = ["429 before the commit", "503 before the commit"]
BEFORE = ["connection refused", "reset before the commit", *STATUS_BEFORE]
STATUS_AFTER = [f"{status} after the commit" for status in (500, 502, 503, 504)]
RESET, SILENCE = "reset after the commit", "silence after the commit"
AFTER = [RESET, "broken body after the commit", *STATUS_AFTER, SILENCE]
LATE = "504 and a late commit"
KILL_BEFORE, KILL_AFTER = "kill before the commit", "kill after the commit"

KEYED = {"idempotency_key": "Idempotency-Key"}
WRONG, RIGHT = [], []


@dataclass
class Entry:
    program: object
    options: dict  # of the check; commits=True stands for the bank's own count
    fails: set = frozenset()
    says: list = ()
    loses: bool = False
    finishes_all: bool = False


class Bank:
    """`charges` is the ground truth. A PUT to a known path changes nothing."""

    def __init__(self):
        self.charges = collections.Counter()
        self.voided, self.put_paths = set(), set()

    def __call__(self, request):
        fields = json.loads(request.body or "{}")
        if request.method == "GET":
            return self.charges[request.query.removeprefix("order=")] > 0
        if request.path == "/void":
            self.voided.add(fields["reference"])
        elif fields.get("reference") in self.voided:
            return 409, "void"
        elif "/charges" in request.path and request.path not in self.put_paths:
            self.charges[fields["order"]] += 1
            if request.method == "PUT":
                self.put_paths.add(request.path)
        return "ok"


def on(target, *faults):
    return {f"{target}: {fault}" for fault in faults}


def charge(*faults):
    return on("POST /charges", *faults)


def wrong(fails, says, *, loses=False, **options):
    """`says` are phrases of the report. The program charges twice, unless it `loses` a charge."""

    def add(program):
        WRONG.append(Entry(program, options, fails=fails, says=says, loses=loses))

    return add


def right(finishes_all=False, **options):
    def add(program):
        RIGHT.append(Entry(program, options, finishes_all=finishes_all))

    return add


async def retry(client, send, when=lambda error: True):
    for tries_left in (2, 1, 0):
        try:
            return await send()
        except client.errors as error:
            if not (tries_left and when(error)):
                raise


def has_status(*statuses):
    return lambda error: isinstance(error, BadStatus) and error.status in statuses


async def once(client, journal, body, watcher=None, **options):
    hooks = {name: client.adapt(options[name]) for name in ("find", "void") if name in options}
    gate = journal.once(lambda: client.order, watcher or client.watcher(), **options | hooks)
    return await client.call(gate(client.adapt(body)))


# Wrong, with no crash at all.

RESENT = "The request had already taken effect"
IGNORED = "Returning says that the work is done"


@wrong(charge(*AFTER, LATE), [RESENT, "POST /charges was committed twice"])
async def retries_every_error(client, folder):
    await retry(client, client.charge)


@wrong(charge("502 after the commit"), [RESENT, "the client got a 502"])
async def retries_a_502_alone(client, folder):
    await retry(client, client.charge, has_status(502))


@wrong(charge(SILENCE), [RESENT, "no answer came"])
async def retries_timeouts_alone(client, folder):
    await retry(client, client.charge, lambda error: isinstance(error, client.timeouts))


@wrong(charge(*AFTER, LATE), ["the Idempotency-Key header changed"], **KEYED)
async def makes_a_new_key_for_each_try(client, folder):
    await retry(client, lambda: client.charge({"Idempotency-Key": uuid.uuid4().hex}))


@wrong(charge(*AFTER, LATE), ['pass idempotency_key="Idempotency-'])
async def sends_a_key_that_the_provider_ignores(client, folder):
    await retry(client, lambda: client.charge({"Idempotency-Key": client.order}))


@wrong(on("PUT /charges/*", *STATUS_AFTER, LATE), ["an id in the path changed"])
async def puts_a_new_id_for_each_try(client, folder):
    def send():
        return client.send("PUT", f"/charges/{uuid.uuid4()}", order=client.order)

    await retry(client, send, has_status(500, 502, 503, 504))


@wrong(charge(*AFTER, LATE), [RESENT])
async def sends_a_new_nonce_for_each_try(client, folder):
    def send():
        path = f"/charges?signature={uuid.uuid4()}"
        return client.send("POST", path, order=client.order, nonce=uuid.uuid4().hex)

    await retry(client, send)


@wrong(charge(*BEFORE), [IGNORED, "Work was lost"], loses=True)
async def swallows_errors(client, folder):
    with suppress(*client.errors):
        await client.charge()


@wrong(charge(*STATUS_BEFORE), [IGNORED, "the client got a 429"], loses=True)
async def leaves_the_status_unchecked(client, folder):
    with suppress(BadStatus):
        await client.charge()


@wrong(charge(LATE), ["not even a lookup could have found it", "GET /charges"])
async def looks_the_charge_up_before_each_retry(client, folder):
    async def send():
        return await client.is_charged() or await client.charge()

    await retry(client, send)


@wrong(on("POST /shipments", "connection refused"), ["also repeated a step that had succeeded"])
async def retries_both_steps_after_a_refusal(client, folder):
    async def send():
        await client.charge()
        await client.send("POST", "/shipments", order=client.order)

    await retry(client, send, client.was_refused)


async def fall_back(client, when):
    try:
        await client.charge()
    except client.errors as error:
        if not when(error):
            raise
        await client.send("POST", "/backup/charges", order=client.order)


@wrong(charge(SILENCE), ["no run without a fault uses that path", "Pass commits="])
async def falls_back_after_a_timeout(client, folder):
    await fall_back(client, lambda error: isinstance(error, client.timeouts))


@wrong(charge(SILENCE), ["The effect was committed twice"], commits=True)
async def falls_back_after_a_timeout_and_is_counted(client, folder):
    await fall_back(client, lambda error: isinstance(error, client.timeouts))


# Wrong once a worker can die, or a job can come again.

REDONE = "its next delivery repeated what had taken effect"
KILLED = "The worker died before it had recorded the request"
EVERY_CASE = {"no fault"} | charge(*BEFORE, *AFTER, LATE, KILL_BEFORE, KILL_AFTER)


@wrong(charge(*AFTER, LATE, KILL_AFTER), [REDONE, KILLED], crashes=True)
async def writes_a_flag_after_the_request(client, folder):
    if not (folder / client.order).exists():
        await client.charge()
        (folder / client.order).touch()


@wrong(charge(*BEFORE, KILL_AFTER), [KILLED, "took for success"], crashes=True)
async def writes_a_flag_in_a_finally(client, folder):
    if not (folder / client.order).exists():
        try:
            await client.charge()
        finally:
            (folder / client.order).touch()


@wrong(charge(*BEFORE, KILL_BEFORE), ["took for success"], loses=True, crashes=True)
async def takes_a_started_flag_for_done(client, folder):
    if not (folder / client.order).exists():
        (folder / client.order).touch()
        await client.charge()


@wrong(charge(*AFTER, LATE, KILL_AFTER), [REDONE, KILLED], crashes=True)
async def marks_after_the_request(client, folder):
    async def body() -> None:
        await client.charge()
        require_attempt().begin_effect()

    await once(client, SqliteJournal(folder / "journal.db"), body, manual)


@wrong(charge(KILL_AFTER), [KILLED, "its attempt in the journal was ended"], crashes=True)
async def marks_in_a_finally(client, folder):
    async def body() -> None:
        try:
            await client.charge()
        finally:
            require_attempt().begin_effect()

    await once(client, SqliteJournal(folder / "journal.db"), body, manual, lease=600)


@wrong(EVERY_CASE, ["A MemoryJournal does not"], crashes=True)
async def keeps_its_journal_in_memory(client, folder, journal=MemoryJournal()):  # noqa: B008
    await once(client, journal, client.charge)


@wrong(charge("connection refused"), [IGNORED], loses=True, crashes=True)
async def returns_try_later_under_once(client, folder):
    async def body() -> str:
        try:
            return await client.charge()
        except client.errors as error:
            if client.was_refused(error):
                return "try later"
            raise

    await once(client, SqliteJournal(folder / "journal.db"), body)


@wrong(charge(LATE), ["not even a lookup could have found it"], crashes=True)
async def has_a_void_that_does_nothing(client, folder):
    async def void(held):
        return True

    await charge_with_hooks(client, folder, void)


async def charge_with_hooks(client, folder, void):
    async def body() -> str:
        return await client.charge(reference=require_attempt().reference)

    async def find(held):
        return Found("ok") if await client.is_charged() else None

    journal = SqliteJournal(folder / "journal.db")
    await once(client, journal, body, lease=600, find=find, void=void)


# Right.


@right()
async def never_retries(client, folder):
    await client.charge()


@right()
async def retries_only_what_was_never_processed(client, folder):
    await retry(client, client.charge, lambda e: client.was_refused(e) or has_status(429)(e))


@right(commits=True)
async def falls_back_only_after_a_refusal(client, folder):
    await fall_back(client, client.was_refused)


@right(finishes_all=True, crashes=True, **KEYED)
async def keeps_one_key(client, folder):
    await retry(client, lambda: client.charge({"Idempotency-Key": client.order}))


@right(finishes_all=True)
async def repeats_one_put(client, folder):
    path = f"/charges/{uuid.uuid4()}"
    await retry(client, lambda: client.send("PUT", path, order=client.order))


@right(finishes_all=True, harmless=lambda request: request.path == "/token", **KEYED)
async def fetches_a_token_by_post_for_each_try(client, folder):
    async def send():
        token = await client.send("POST", "/token", secret="hunter2")
        await client.charge({"Authorization": token, "Idempotency-Key": client.order})

    await retry(client, send)


@right()
async def fetches_a_token_by_post_and_keeps_it(client, folder):
    if not (folder / "token").exists():
        (folder / "token").write_text(await client.send("POST", "/token", secret="hunter2"))
    await client.charge({"Authorization": (folder / "token").read_text()})


@right(crashes=True)
async def runs_under_once(client, folder):
    journal = SqliteJournal(folder / "journal.db")
    await retry(client, lambda: once(client, journal, client.charge), journal.retry_if())


@right(finishes_all=True, crashes=True, harmless=lambda request: request.path == "/void")
async def runs_under_once_with_find_and_void(client, folder):
    async def void(held):
        return await client.send("POST", "/void", reference=held.reference) == "ok"

    await charge_with_hooks(client, folder, void)
