"""Small programs that charge an order, wrong and right, and the bank that they call.

Each wrong one lists every case that must fail. The lists come from reading the program.
"""

import collections
import fcntl
import http.client
import io
import itertools
import json
import uuid
from contextlib import suppress
from dataclasses import dataclass

from requests.adapters import HTTPAdapter, Retry

from recovery_evidence.recording import (
    Found,
    MemoryJournal,
    SqliteJournal,
    manual,
    require_attempt,
)
from tests.testing.corpus_clients import BadStatus, BareSocket, Requests

STATUS_BEFORE = ["429 before the commit", "503 before the commit"]
BEFORE = ["connection refused", "reset before the commit", *STATUS_BEFORE]
TAKEN_FOR_SUCCESS = [f"{each} before the commit" for each in ("close", "silence", 500, 502, 504)]
RETRY_AFTER = "503 with Retry-After after the commit"
STATUS_AFTER = [*(f"{status} after the commit" for status in (500, 502, 503, 504)), RETRY_AFTER]
RESET, SILENCE = "reset after the commit", "silence after the commit"
CLOSE = "close after the commit"
AFTER = [RESET, CLOSE, "broken body after the commit", *STATUS_AFTER, SILENCE]
LATE = "504 and a late commit"
KILL_BEFORE, KILL_AFTER = "kill before the commit", "kill after the commit"
OVERLAP = "second delivery before the commit"
OUTAGES = [f"outage of {what}" for what in ("refusals", "resets", "429s", "503s", "silence")]

KEYED = {"idempotency_key": "Idempotency-Key"}
PUTS_ACT_ONCE = {"repeatable": lambda request: request.method == "PUT"}
WRONG, RIGHT = [], []


@dataclass
class Entry:
    program: object
    options: dict  # of the check; commits=True stands for the bank's own count
    fails: set = frozenset()
    says: list = ()
    loses: bool = False
    finishes_all: bool = False  # but for outages
    client: type | None = None  # if only one will do


class Bank:
    """`charges` is the ground truth. A PUT to a known path changes nothing, but for /append."""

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
        elif request.path == "/append":
            if "offset" in fields and fields["offset"] != self.charges[fields["order"]]:
                return 412, "the log has grown"
            self.charges[fields["order"]] += 1
        elif "/charges" in request.path and request.path not in self.put_paths:
            self.charges[fields["order"]] += 1
            if request.method == "PUT":
                self.put_paths.add(request.path)
        return "ok"


def on(target, *faults):
    return {f"{target}: {fault}" for fault in faults}


def charge(*faults):
    return on("POST /charges", *faults)


def wrong(fails, says, *, loses=False, client=None, **options):
    """`says` are phrases of the report. The program charges twice, unless it `loses` a charge."""

    def add(program):
        WRONG.append(Entry(program, options, fails=fails, says=says, loses=loses, client=client))

    return add


def right(*, finishes_all=False, client=None, **options):
    def add(program):
        RIGHT.append(Entry(program, options, finishes_all=finishes_all, client=client))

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


@wrong(on("PUT /charges/*", *STATUS_AFTER, LATE), ["an id in the path changed"], **PUTS_ACT_ONCE)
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


@wrong(charge(*BEFORE, *TAKEN_FOR_SUCCESS), [IGNORED, "Work was lost"], loses=True)
async def swallows_errors(client, folder):
    with suppress(*client.errors):
        await client.charge()


@wrong(
    charge(*STATUS_BEFORE, *TAKEN_FOR_SUCCESS[2:]), [IGNORED, "the client got a 429"], loses=True
)
async def leaves_the_status_unchecked(client, folder):
    with suppress(BadStatus):
        await client.charge()


EVERY_LATE = [LATE, "reset and a late commit", "silence and a late commit"]


@wrong(charge(*EVERY_LATE), ["not even a lookup could have found it", "GET /charges"])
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


@wrong(charge(CLOSE), [RESENT, "closed with no answer", "a stale connection"], client=BareSocket)
async def takes_an_orderly_close_for_a_stale_connection(client, folder):
    await retry(client, client.charge, lambda e: isinstance(e, http.client.RemoteDisconnected))


async def charge_with_urllib3s_retry(client, **options):
    policy = Retry(total=2, read=0, other=0, allowed_methods=None, **options)
    client.session.mount("https://", HTTPAdapter(max_retries=policy))
    await client.charge()


@wrong(charge(RETRY_AFTER), [RESENT, "Retry-After says when to come back"], client=Requests)
async def resends_whenever_it_is_told_when_to_come_back(client, folder):
    await charge_with_urllib3s_retry(client)


@wrong(charge(*STATUS_AFTER, LATE), [RESENT], client=Requests)
async def mounts_a_retry_of_server_errors_on_https(client, folder):
    await charge_with_urllib3s_retry(client, status_forcelist=[500, 502, 503, 504])


async def charge_with_one_key(client):
    await retry(client, lambda: client.charge({"Idempotency-Key": client.order}))


@wrong(charge(*OUTAGES), ["Work was lost", "When the tries run out"], loses=True, **KEYED)
async def returns_when_its_tries_run_out(client, folder):
    with suppress(*client.errors):
        await charge_with_one_key(client)


@wrong(charge("outage of 429s"), ["still trying after 200 failures", "Limit its"], loses=True)
async def never_gives_up(client, folder):
    while True:
        try:
            return await client.charge()
        except BadStatus as error:
            if error.status != 429:
                raise


@wrong(charge("reset, 409 and a late commit"), ["its key was still in use", "new key"], **KEYED)
async def takes_a_fresh_key_after_a_409(client, folder):
    conflicts = itertools.count()

    async def send_with_one_key():
        key = {"Idempotency-Key": f"{client.order}-{next(conflicts)}"}
        await retry(client, lambda: client.charge(key), lambda error: not has_status(409)(error))

    await retry(client, send_with_one_key, has_status(409))


@wrong(on("PUT /append", *AFTER, LATE), [RESENT, "does not append, pass repeatable="])
async def appends_by_put(client, folder):
    await retry(client, lambda: client.send("PUT", "/append", order=client.order))


async def upload(client, *, rewinds):
    file = io.BytesIO(json.dumps({"order": client.order}).encode())

    def send():
        if rewinds:
            file.seek(0)
        return client.send_bytes("POST", "/charges", file.read())

    await retry(client, send, has_status(429))


@wrong(charge("429 before the commit"), ["without its content", "Rewind or reopen"], loses=True)
async def uploads_again_without_rewinding(client, folder):
    await upload(client, rewinds=False)


@wrong(on("GET /charges", "503", "connection refused"), ["A read failed, and the retry also"])
async def starts_over_when_a_read_fails(client, folder):
    for _ in range(2):
        await client.charge()
        with suppress(*client.errors):
            return await client.is_charged()
    raise RuntimeError("the charge could not be confirmed")


async def void_and_look_up(client, errors_that_mean_not_sent):
    try:
        await client.charge(reference=client.order)
    except client.errors:
        with suppress(*errors_that_mean_not_sent):
            await client.send("POST", "/void", reference=client.order)
            if await client.is_charged():
                return
        await client.charge()


VOID = {"harmless": lambda request: request.path == "/void"}


@wrong(
    charge(
        f"{RESET}, and an outage of resets on reads",
        *(
            f"{fault}, and an outage of 503s on reads"
            for fault in (RESET, STATUS_AFTER[3], SILENCE)
        ),
    ),
    ["A failed lookup does not mean 'not sent'"],
    **VOID,
)
async def takes_a_failed_lookup_for_not_sent(client, folder):
    await void_and_look_up(client, client.errors)


@wrong(charge("silence and a late commit"), ["not even a lookup could have found it"])
async def looks_the_charge_up_after_a_timeout_alone(client, folder):
    try:
        await client.charge()
    except client.timeouts:
        if not await client.is_charged():
            await client.charge()


async def charge_with_a_key_in_the_body(client):
    await retry(client, lambda: client.charge(idempotency_key=client.order))


@wrong(charge(*AFTER, LATE), ["seems to hold a key", "a function that gives a request's key"])
async def sends_a_key_in_the_body_that_the_provider_ignores(client, folder):
    await charge_with_a_key_in_the_body(client)


@wrong(charge(*AFTER, LATE), ["run was called again", "journal did not know"], client=BareSocket)
async def never_marks(client, folder):
    with SqliteJournal(folder / "journal.db") as journal:
        await once(client, journal, client.charge, manual)


# Wrong once a worker can die, or a job can come again.

REDONE = "its next delivery repeated what had taken effect"
KILLED = "The worker died before it had recorded the request"
OVERLAPPED = "both workers found it not yet done"
EVERY_CASE = {"no fault"} | charge(*BEFORE, *AFTER, LATE, KILL_BEFORE, KILL_AFTER, OVERLAP)


@wrong(charge(*AFTER, LATE, KILL_AFTER, OVERLAP), [REDONE, KILLED, OVERLAPPED], crashes=True)
async def writes_a_flag_after_the_request(client, folder):
    if not (folder / client.order).exists():
        await client.charge()
        (folder / client.order).touch()


@wrong(charge(*BEFORE, KILL_AFTER, OVERLAP), [KILLED, "took for success"], crashes=True)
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


@wrong(charge(*AFTER, LATE, KILL_AFTER), [REDONE, KILLED], crashes=True, client=BareSocket)
async def marks_after_the_request(client, folder):
    async def body() -> None:
        await client.charge()
        require_attempt().begin_effect()

    await once(client, SqliteJournal(folder / "journal.db"), body, manual)


@wrong(charge(KILL_AFTER), [KILLED, "in the journal was ended"], crashes=True, client=BareSocket)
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


@wrong(charge("connection refused"), [IGNORED], loses=True, crashes=True, client=BareSocket)
async def returns_try_later_under_once(client, folder):
    async def body() -> str:
        require_attempt().begin_effect()
        try:
            return await client.charge()
        except client.errors as error:
            if client.was_refused(error):
                return "try later"
            raise

    await once(client, SqliteJournal(folder / "journal.db"), body)


@wrong(charge(*EVERY_LATE), ["not even a lookup could have found it"], crashes=True)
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
    await charge_with_one_key(client)


@right(finishes_all=True, idempotency_key=lambda r: json.loads(r.body)["idempotency_key"])
async def keeps_one_key_in_the_body(client, folder):
    await charge_with_a_key_in_the_body(client)


@right(client=Requests)
async def lets_urllib3_retry_refusals_alone(client, folder):
    await charge_with_urllib3s_retry(client, respect_retry_after_header=False)


@right()
async def appends_by_put_at_an_offset(client, folder):
    await retry(client, lambda: client.send("PUT", "/append", order=client.order, offset=0))


@right()
async def rewinds_its_upload(client, folder):
    await upload(client, rewinds=True)


@right()
async def retries_a_read_by_itself(client, folder):
    await client.charge()
    await retry(client, client.is_charged)


@right(finishes_all=True, **VOID)
async def lets_a_failed_lookup_out(client, folder):
    await void_and_look_up(client, errors_that_mean_not_sent=())


@right(client=BareSocket)
async def marks_before_the_request(client, folder):
    async def body() -> None:
        require_attempt().begin_effect()
        await client.charge()

    with SqliteJournal(folder / "journal.db") as journal:
        await once(client, journal, body, manual)


@right()
async def never_marks_what_the_attempt_sees(client, folder):
    with SqliteJournal(folder / "journal.db") as journal:
        await once(client, journal, client.charge, manual)


@right(crashes=True)
async def waits_for_a_lock_and_writes_a_flag_before_the_request(client, folder):
    with (folder / f"{client.order}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / f"{client.order}.done").exists():
            (folder / f"{client.order}.started").touch(exist_ok=False)
            await client.charge()
            (folder / f"{client.order}.done").touch()


@right(finishes_all=True, **PUTS_ACT_ONCE)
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


@right(finishes_all=True, crashes=True, **VOID)
async def runs_under_once_with_find_and_void(client, folder):
    async def void(held):
        return await client.send("POST", "/void", reference=held.reference) == "ok"

    await charge_with_hooks(client, folder, void)
