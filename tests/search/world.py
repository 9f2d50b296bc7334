"""One operation's world: who can do what next, with the real state machine as its journal.

The world counts effects itself. Everyone keeps their promises, and anyone can die at any step.
Looking and acting are separate steps, so everyone can act on a stale view. The code that drives
the machine, such as `once` and `reconcile`, does not run here: these rules stand in for it.
"""

from typing import NamedTuple

from tests.search.journal import Journal, content_of
from tests.support.journals import COMPLETED, QUARANTINED, RUNNING


class Cast(NamedTuple):
    """Who shares the operation with its two workers, and what can go wrong."""

    attempts: int
    leases: bool = False
    """An attempt can expire at any moment, and its owner may live on."""
    reconcilers: int = 0
    operators: int = 0
    supervisor: bool = False
    administrator: bool = False
    """Someone withdraws the operation, corrects its receipt, or restores the journal."""
    untidy_owners: bool = False
    """They may send no reference, fail to clean up, and report marks that were never granted."""
    early_receipts: bool = True
    """An owner may store its receipt before it ends."""
    lost_writes: bool = False
    """The journal can fall back as far as its last synced write, while everyone else lives on."""
    late_commits: bool = False
    """The provider may accept a request now, and commit it later unless a void cancels it."""
    amendable: bool = False
    """Calls come with two intents, and the hooks of one see no effect of the other."""
    adding_an_intent: bool = False
    """Calls for A that name no intent meet calls that name A or B. None of them may amend."""

    # Each of these breaks a promise, or takes a guard out of the code that drives the machine.
    lying_operators: bool = False
    ignored_revisions: bool = False
    hooks_ignore_intent: bool = False
    results_ignore_intent: bool = False


# A worker's phase. An ARMED one has a standing mark, and its request can commit at any moment.
# An ANSWERED one has heard that its request was committed, or accepted.
# A LEAKING one has lowered its cleanup facts, and left its request to whatever it leaked.
IDLE, CLAIMED, ARMED, ANSWERED, LEAKING = "idle", "claimed", "armed", "answered", "leaking"
# What its request carries.
NO_REFERENCE, REFERENCE, VOID_REFERENCE = "no reference", "reference", "void reference"
# A reconciler's next step.
LOOK, VOID, FIND, WRITE = "look", "void", "find", "write"
STALE = -1
# A request is known by its attempt's token, or by one of these.
UNVOIDABLE, LEAKED = 0, -1


class Worker(NamedTuple):
    phase: str = IDLE
    token: int = 0
    number: int = 0
    intent: str = ""
    carries: str = NO_REFERENCE
    mark_stands: bool = False

    def request(self, is_accepted):
        token = self.token if self.carries == REFERENCE else UNVOIDABLE
        return Request(token, content_of(self.intent), is_accepted)


class Request(NamedTuple):
    """A request that has not committed, and whose sender no longer waits for an answer."""

    token: int
    intent: str
    is_accepted: bool = False
    """It is sure to commit, unless a void cancels it. Any other request may also get lost."""


class Reconciler(NamedTuple):
    next_step: str = LOOK
    intent: str = ""
    token: int = 0
    voided: bool = False
    found: bool = False
    writes_since: int = 0
    """At 0, the revision that it read is current. STALE is for good."""


RESTING, AWAY, NO_FINDING = Worker(), Reconciler(), ()


class World(NamedTuple):
    reconcilers: tuple
    operators: tuple  # each NO_FINDING, or (attempt, committed, clean)
    workers: tuple = (RESTING, RESTING)
    supervisor: int = 0  # the running attempt that it saw, or 0
    row: int = 0  # an index into the journal
    fallbacks: tuple = ()  # the rows from the last synced one on, less the current one
    starts: int = 0
    intents: str = "A"  # the letters of the calls that have come so far
    requests: tuple = ()
    effects: tuple = ()  # the content of each commit
    promised: tuple = ()  # the content of each call that succeeded ahead of its commit
    took_foreign_result: bool = False

    def with_request(self, request):
        return self._replace(requests=alike(*self.requests, request))

    def with_effect(self, content):
        promised = tuple(each for each in self.promised if each != content)
        return self._replace(effects=alike(*self.effects, content), promised=promised)

    def with_success(self, content):
        if content in self.effects:
            return self
        return self._replace(promised=alike(*{*self.promised, content}))

    def has_leak(self):
        return any(request.token == LEAKED for request in self.requests)

    def sure_effects(self):
        """The intent of each effect that has happened, or that the provider has accepted."""
        return self.effects + tuple(each.intent for each in self.requests if each.is_accepted)


def alike(*members):
    """Members of one kind are alike, so sorting them merges mirror images."""
    return tuple(sorted(members))


def each_with_others(members):
    return {(me, members[:n] + members[n + 1 :]) for n, me in enumerate(members)}


class Rules:
    def __init__(self, cast):
        self.cast = cast
        self.journal = Journal()
        self.records = self.journal.records
        self.first = World((AWAY,) * cast.reconcilers, (NO_FINDING,) * cast.operators)
        if cast.adding_an_intent:
            self.first = self.first._replace(intents="aAB")

    # The journal.

    def write(self, world, *step):
        """The world after a step of the machine, or None if it was refused."""
        if (result := self.journal.step(world.row, *step)) is None:
            return None
        row, synced = result
        if synced is None:
            return world
        can_be_lost = self.cast.lost_writes and not synced
        return self.move_journal(
            world, row, (*world.fallbacks, world.row) if can_be_lost else (), 1
        )

    def move_journal(self, world, row, fallbacks, writes):
        reconcilers = world.reconcilers
        if any(me != AWAY for me in reconcilers) and not self.cast.ignored_revisions:
            reconcilers = alike(*(self.aged(me, writes, len(fallbacks)) for me in reconcilers))
        return world._replace(row=row, fallbacks=fallbacks, reconcilers=reconcilers)

    @staticmethod
    def aged(me, writes, most):
        if me == AWAY or me.writes_since == STALE:
            return me
        if 0 <= me.writes_since + writes <= most:  # a loss can bring its revision back
            return me._replace(writes_since=me.writes_since + writes)
        # Its answer will be thrown away, but a void still reaches the provider.
        return (
            Reconciler(VOID, token=me.token, writes_since=STALE) if me.next_step == VOID else AWAY
        )

    def losses(self, world):
        for n, row in enumerate(world.fallbacks):
            yield self.move_journal(world, row, world.fallbacks[:n], n - len(world.fallbacks))

    def with_result(self, world, call, receipt):
        """With no intent stored, the caller has said that the name alone identifies the work."""
        if receipt in (None, content_of(call)) or self.records[world.row].claim.intent is None:
            return world
        return world._replace(took_foreign_result=True)

    # Each member's moves are pairs: the world, or None after a refusal, and what it then is.

    def worker_moves(self, world, me):
        if me.phase == IDLE:
            yield from self.entries(world)
            return
        owner = me.token, me.number, me.intent, self.cast.leases
        can_commit = me.phase == ARMED and me.carries != VOID_REFERENCE
        for after in self.departures(world, me, owner):
            yield after, RESTING
            if can_commit:
                yield after.with_request(me.request(is_accepted=False)), RESTING
        if can_commit:
            yield world.with_effect(content_of(me.intent)), me._replace(phase=ANSWERED)
            if self.cast.late_commits:
                yield world.with_request(me.request(is_accepted=True)), me._replace(phase=ANSWERED)
        if me.phase == CLAIMED:
            for carries in {me.carries, NO_REFERENCE} if self.cast.untidy_owners else {me.carries}:
                marked = self.write(world, "mark", owner, carries != NO_REFERENCE)
                yield marked, me._replace(phase=ARMED, carries=carries, mark_stands=True)
        elif me.phase == ARMED:
            yield world, me._replace(phase=CLAIMED, mark_stands=False)  # the mark is refuted
        elif me.phase == ANSWERED and self.cast.early_receipts:
            stored = self.write(world, "set_receipt", owner)
            yield stored, me._replace(carries=NO_REFERENCE)
        if self.cast.untidy_owners and me.phase in (CLAIMED, ARMED):
            yield from self.untidy_moves(world, me, owner)

    def entries(self, world):
        cast, token = self.cast, world.starts + 1
        carries = REFERENCE if cast.reconcilers else NO_REFERENCE
        # The two intents are alike, so the first call may as well have A.
        for intent in "AB" if cast.amendable and world.starts else world.intents:
            call = (token, 1, intent, cast.leases), cast.amendable
            receipt = self.journal.ask(world.row, "replayed", *call)
            yield self.with_result(world, intent, receipt), RESTING
            if token <= cast.attempts and (after := self.write(world, "start", *call)):
                number = self.records[after.row].claim.number
                intents = world.intents if intent in world.intents else world.intents + intent
                me = Worker(CLAIMED, token, number, intent, carries)
                yield after._replace(starts=token, intents=intents), me

    def departures(self, world, me, owner):
        """A crash, and each way in which the block can end."""
        yield world
        is_fenced = not self.journal.ask(world.row, "holds", owner)
        for clean in {me.phase != LEAKING, me.phase != LEAKING and not self.cast.untidy_owners}:
            facts = me.mark_stands, clean, me.carries != NO_REFERENCE
            yield self.end(world, me, owner, True, *facts, False)
            if me.phase == ANSWERED or not me.mark_stands:  # it did its effect, or never meant to
                yield self.end(world, me, owner, False, *facts, False)
            # Under `once`, a holder that returns with no mark says that no effect was needed.
            if me.phase == ANSWERED or (is_fenced and not me.mark_stands):
                yield self.end(world, me, owner, False, *facts, True)

    def end(self, world, me, owner, raised, *known):
        after = self.write(world, "end", owner, raised, *known)
        if after is None or raised or me.phase != ANSWERED:
            return after
        is_overruled = self.journal.ask(after.row, "overrules", owner, raised, *known)
        return after if is_overruled else after.with_success(content_of(me.intent))

    def untidy_moves(self, world, me, owner):
        if me.phase == CLAIMED:
            counted = self.write(world, "count_mark", owner)
            yield counted, me._replace(carries=NO_REFERENCE)
        if self.cast.leases:
            after = self.write(world, "lower_facts", owner)
            # What it leaks can act, unless its lease's promise has already been relied on.
            record = self.records[world.row]
            is_awaited = me.phase == ARMED and record.state is QUARANTINED
            if (record.state is RUNNING or is_awaited) and record.claim.token == me.token:
                after = after.with_request(Request(LEAKED, content_of(me.intent)))
            if me.phase == CLAIMED or after.has_leak() or me.carries == VOID_REFERENCE:
                yield after, me._replace(phase=LEAKING)

    def reconciler_moves(self, world, me):
        if me.next_step == LOOK:
            for intent in world.intents:
                yield from self.looks(world, Reconciler(FIND, intent))
            return
        yield world, AWAY
        if me.next_step == VOID:
            after = me._replace(next_step=FIND, token=0, voided=True)
            yield self.void(world, me.token), AWAY if me.writes_since == STALE else after
        elif me.next_step == FIND:
            yield world, me._replace(next_step=WRITE, found=content_of(me.intent) in world.effects)
        elif me.writes_since == 0:
            receipt = content_of(me.intent) if me.found else None
            yield self.write(world, "take_answer", receipt, me.voided), AWAY

    def looks(self, world, me):
        """A call that failed or was refused, at any earlier time, now reads the record."""
        cast, record = self.cast, self.records[world.row]
        may_find = self.journal.ask(world.row, "may_find", me.intent)
        if record.state is COMPLETED and (may_find or cast.results_ignore_intent):
            yield self.with_result(world, me.intent, record.receipt_text), AWAY
        if record.state is QUARANTINED and (may_find or cast.hooks_ignore_intent):
            yield world, me  # it has no `void`, or that says False
            asked = ("is_voidable",) if cast.hooks_ignore_intent else ("may_void", me.intent)
            if self.journal.ask(world.row, *asked):
                announced = self.write(world, "announce_void")
                yield announced, me._replace(next_step=VOID, token=record.claim.token)

    @staticmethod
    def void(world, token):
        workers = (
            me._replace(carries=VOID_REFERENCE)
            if (me.token, me.carries) == (token, REFERENCE)
            else me
            for me in world.workers
        )
        requests = tuple(request for request in world.requests if request.token != token)
        return world._replace(workers=alike(*workers), requests=requests)

    def operator_moves(self, world, finding):
        record = self.records[world.row]
        if finding != NO_FINDING:
            yield world, NO_FINDING
            yield self.write(world, "resolve", *finding), NO_FINDING
        elif record.state is QUARANTINED:
            can_act = world.requests or any(me.phase == ARMED for me in world.workers)
            if world.effects:
                yield world, (record.claim.number, True, False)
            if not (world.effects or can_act) or self.cast.lying_operators:
                for clean in (False, True):
                    yield world, (record.claim.number, False, clean)

    def supervisor_moves(self, world):
        """It may take a live owner for dead. Fencing has to make even that harmless."""
        record = self.records[world.row]
        if not world.supervisor:
            if record.state is RUNNING:
                yield world, record.claim.number
            return
        yield world, 0
        for kind in ("PROCESS_EXIT", "UNKNOWN"):
            for clean in {False, not world.has_leak()}:
                yield self.write(world, "recover", world.supervisor, kind, clean), 0

    def moves(self, world):
        """Every next world, apart from `losses`."""
        for me, others in each_with_others(world.workers):
            for after, me_after in self.worker_moves(world, me):
                yield after and after._replace(workers=alike(me_after, *others))
        for me, others in each_with_others(world.reconcilers):
            # The others' views go stale if this one writes.
            for after, me_after in self.reconciler_moves(world._replace(reconcilers=others), me):
                yield after._replace(reconcilers=alike(me_after, *after.reconcilers))
        for me, others in each_with_others(world.operators):
            for after, me_after in self.operator_moves(world, me):
                yield after and after._replace(operators=alike(me_after, *others))
        if self.cast.supervisor:
            for after, seen in self.supervisor_moves(world):
                yield after and after._replace(supervisor=seen)
        for request, others in each_with_others(world.requests):
            yield world._replace(requests=others).with_effect(request.intent)
            if not request.is_accepted:
                yield world._replace(requests=others)  # it is lost
        if self.cast.leases:
            yield self.write(world, "expire")
        if self.cast.reconcilers:
            yield self.write(world, "complete_by_receipt")
        if self.cast.administrator:
            yield self.write(world, "withdraw")
            yield self.write(world, "restore")
            for intent in world.effects:
                yield self.write(world, "correct_receipt", intent)
