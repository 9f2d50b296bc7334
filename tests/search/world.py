"""One operation's world: who can do what next, with the real state machine as its journal.

The world counts effects itself. Everyone keeps their promises, and anyone can die at any step.
Looking and acting are separate steps, so everyone can act on a stale view.
"""

import collections
import math
from functools import cache
from typing import NamedTuple

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import AttemptRefusedError, StateConflictError
from recovery_evidence.recording._core import machine, syncing
from recovery_evidence.recording._core.model import Claim, Ending
from tests.support import CLEAN, LEAKY
from tests.support.journals import QUARANTINED, RUNNING

NAME = "op"
FACTS = (LEAKY, CLEAN)


class Cast(NamedTuple):
    """Who shares the operation with its two workers, and what can go wrong."""

    attempts: int
    leases: bool = False
    """An attempt can expire at any moment, and its owner may live on."""
    reconcilers: int = 0
    operators: int = 0
    supervisor: bool = False
    administrator: bool = False
    """Someone withdraws the operation, or says that the journal was restored."""
    untidy_owners: bool = False
    """They may send no reference, fail to clean up, and report marks that were never granted."""
    lost_writes: bool = False
    """The journal can fall back as far as its last synced write, while everyone else lives on."""
    lying_operators: bool = False
    ignored_revisions: bool = False


# A worker's phase. An ARMED one has a standing mark, and its request can commit at any moment.
# A LEAKING one has lowered its cleanup facts, and left its request to whatever it leaked.
IDLE, CLAIMED, ARMED, DONE, LEAKING = range(5)
# What its request carries.
NO_REFERENCE, REFERENCE, VOID_REFERENCE = range(3)
# A reconciler's next step.
LOOK, VOID, FIND, WRITE = range(4)
STALE = -1
# A request on its way is known by its attempt's token, or by one of these.
UNVOIDABLE, LEAKED = 0, -1


class Worker(NamedTuple):
    phase: int = IDLE
    token: int = 0
    number: int = 0
    carries: int = NO_REFERENCE
    mark_stands: bool = False


class Reconciler(NamedTuple):
    next_step: int = LOOK
    token: int = 0
    voided: bool = False
    found: bool = False
    writes_since: int = 0
    """At 0, the revision that it read is current. STALE is for good."""


RESTING, AWAY, NO_FINDING = Worker(), Reconciler(), ()


class World(NamedTuple):
    record: int  # an index into Rules.records
    fallbacks: tuple  # the records from the last synced one on, less the current one
    starts: int
    effects: int
    on_their_way: tuple  # requests whose sender no longer waits for them
    workers: tuple
    reconcilers: tuple
    operators: tuple  # each NO_FINDING, or (attempt, committed, clean)
    supervisor: int  # the running attempt that it saw, or 0


def claim(token, number, leases=False):
    return Claim(NAME, number, None, None, token, lease_seconds=1 if leases else None)


def end(record, owner, raised, mark_stands, clean, voidable, returned):
    kind = InterruptionKind.ERROR
    ending = Ending(raised, mark_stands, FACTS[clean], kind, voidable=voidable, returned=returned)
    return machine.end(record, claim(*owner), ending)


STEPS = {
    "start": lambda record, token, leases: machine.start(record, claim(token, 1, leases), 0),
    "mark": lambda record, owner, voidable: machine.mark(record, claim(*owner), voidable),
    "count mark": lambda record, owner: machine.count_mark(record, claim(*owner)),
    "receipt": lambda record, owner: machine.set_receipt(record, claim(*owner), "receipt"),
    "lower": lambda record, owner: machine.lower_facts(record, claim(*owner), LEAKY),
    "end": end,
    "expire": lambda record: machine.expire(record, math.inf),
    "use receipt": lambda record: machine.complete_by_receipt(record),
    "answer": lambda record, found, voided: machine.take_answer(record, found, None, voided),
    "recover": lambda record, n, kind, clean: machine.recover(
        record, NAME, n, kind, FACTS[clean], ""
    ),
    "resolve": lambda record, n, committed, clean: machine.resolve(
        record, NAME, n, committed, "", CLEAN if clean else None, None
    ),
    "withdraw": lambda record: machine.withdraw(record, NAME),
    "restore": lambda record: machine.restore(record),
}


def alike(*members):
    """Members of one kind are alike, so sorting them merges mirror images."""
    return tuple(sorted(members))


def each_with_others(members):
    return {(me, members[:n] + members[n + 1 :]) for n, me in enumerate(members)}


class Rules:
    def __init__(self, cast):
        self.cast = cast
        self.records = [machine.NEW]
        self.indexes = {machine.NEW: 0}
        self.transitions = collections.defaultdict(set)
        self.step = cache(self.step)
        reconcilers, operators = (AWAY,) * cast.reconcilers, (NO_FINDING,) * cast.operators
        self.first = World(0, (), 0, 0, (), (RESTING, RESTING), reconcilers, operators, 0)

    # The journal.

    def step(self, index, name, *arguments):
        """None for a refusal. Otherwise the next record, and if it was written, whether synced."""
        before = self.records[index]
        try:
            after, event = STEPS[name](before, *arguments)
        except (AttemptRefusedError, StateConflictError):
            return None
        if event is None:
            return index, None
        if after.state is not before.state:
            self.transitions[before.state, after.state].add(event.name)
        if after not in self.indexes:
            self.indexes[after] = len(self.records)
            self.records.append(after)
        # A restore shuts the journal until a synced write of its own.
        can_be_lost = self.cast.lost_writes and name != "restore"
        return self.indexes[after], not can_be_lost or syncing.must_sync(before, event)

    def write(self, world, *step):
        """The world after a step of the machine, or None if it was refused."""
        if (result := self.step(world.record, *step)) is None:
            return None
        record, synced = result
        if synced is None:
            return world
        return self.move_journal(
            world, record, () if synced else (*world.fallbacks, world.record), 1
        )

    def move_journal(self, world, record, fallbacks, writes):
        reconcilers = world.reconcilers
        if any(me != AWAY for me in reconcilers) and not self.cast.ignored_revisions:
            reconcilers = alike(*(self.aged(me, writes, len(fallbacks)) for me in reconcilers))
        return world._replace(record=record, fallbacks=fallbacks, reconcilers=reconcilers)

    @staticmethod
    def aged(me, writes, most):
        if me == AWAY or me.writes_since == STALE:
            return me
        if 0 <= me.writes_since + writes <= most:  # a loss can bring its revision back
            return me._replace(writes_since=me.writes_since + writes)
        # Its answer will be thrown away, but a void still reaches the provider.
        return me._replace(writes_since=STALE) if me.next_step == VOID else AWAY

    def losses(self, world):
        for n, record in enumerate(world.fallbacks):
            yield self.move_journal(world, record, world.fallbacks[:n], n - len(world.fallbacks))

    # Each member's moves are pairs: the world, or None after a refusal, and what it then is.

    def worker_moves(self, world, me):
        if me.phase == IDLE:
            yield from self.entries(world)
            return
        owner = me.token, me.number
        for after in self.departures(world, me):
            yield after, RESTING
            if me.phase == ARMED and me.carries != VOID_REFERENCE and after is not None:
                request = me.token if me.carries == REFERENCE else UNVOIDABLE
                yield after._replace(on_their_way=alike(*after.on_their_way, request)), RESTING
        if me.phase == CLAIMED:
            for carries in {me.carries, NO_REFERENCE} if self.cast.untidy_owners else {me.carries}:
                marked = self.write(world, "mark", owner, carries != NO_REFERENCE)
                yield marked, me._replace(phase=ARMED, carries=carries, mark_stands=True)
        elif me.phase == ARMED:
            if me.carries != VOID_REFERENCE:
                yield world._replace(effects=world.effects + 1), me._replace(phase=DONE)
            yield world, me._replace(phase=CLAIMED, mark_stands=False)  # the mark is refuted
        elif me.phase == DONE:
            yield self.write(world, "receipt", owner), me._replace(carries=NO_REFERENCE)
        if self.cast.untidy_owners and me.phase in (CLAIMED, ARMED):
            yield from self.untidy_moves(world, me, owner)

    def entries(self, world):
        token = world.starts + 1
        if token <= self.cast.attempts:
            after = self.write(world, "start", token, self.cast.leases)
            if after is not None:
                number = self.records[after.record].claim.number
                carries = REFERENCE if self.cast.reconcilers else NO_REFERENCE
                yield after._replace(starts=token), Worker(CLAIMED, token, number, carries)

    def departures(self, world, me):
        """A crash, and each way in which the block can end."""
        yield world
        owner, voidable = (me.token, me.number), me.carries != NO_REFERENCE
        is_fenced = not machine.holds(self.records[world.record], claim(*owner))
        for clean in {me.phase != LEAKING, me.phase != LEAKING and not self.cast.untidy_owners}:
            facts = me.mark_stands, clean, voidable
            yield self.write(world, "end", owner, True, *facts, False)
            if me.phase == DONE or not me.mark_stands:  # it did its effect, or never meant to
                yield self.write(world, "end", owner, False, *facts, False)
            # Under `once`, a holder that returns with no mark says that no effect was needed.
            if me.phase == DONE or (is_fenced and not me.mark_stands):
                yield self.write(world, "end", owner, False, *facts, True)

    def untidy_moves(self, world, me, owner):
        if me.phase == CLAIMED:
            yield self.write(world, "count mark", owner), me._replace(carries=NO_REFERENCE)
        if self.cast.leases:
            after, record = self.write(world, "lower", owner), self.records[world.record]
            # What it leaks can act, unless its lease's promise has already been relied on.
            is_awaited = me.phase == ARMED and record.held_by == "expiry"
            if (record.state is RUNNING or is_awaited) and record.claim.token == me.token:
                after = after._replace(on_their_way=alike(*after.on_their_way, LEAKED))
            if me.phase == CLAIMED or LEAKED in after.on_their_way or me.carries == VOID_REFERENCE:
                yield after, me._replace(phase=LEAKING)

    def reconciler_moves(self, world, me):
        record = self.records[world.record]
        if me.next_step == LOOK:
            if record.state is QUARANTINED:
                yield world, Reconciler(FIND)  # it has no `void`, or that says False
                if machine.may_void(record):
                    yield world, Reconciler(VOID, record.claim.token)
            return
        yield world, AWAY
        if me.next_step == VOID:
            after = me._replace(next_step=FIND, token=0, voided=True)
            yield self.void(world, me.token), AWAY if me.writes_since == STALE else after
        elif me.next_step == FIND:
            yield world, me._replace(next_step=WRITE, found=world.effects > 0)
        elif me.writes_since == 0:
            yield self.write(world, "answer", me.found, me.voided), AWAY

    @staticmethod
    def void(world, token):
        workers = (
            me._replace(carries=VOID_REFERENCE)
            if (me.token, me.carries) == (token, REFERENCE)
            else me
            for me in world.workers
        )
        requests = tuple(request for request in world.on_their_way if request != token)
        return world._replace(workers=alike(*workers), on_their_way=requests)

    def operator_moves(self, world, finding):
        record = self.records[world.record]
        if finding != NO_FINDING:
            yield world, NO_FINDING
            yield self.write(world, "resolve", *finding), NO_FINDING
        elif record.state is QUARANTINED:
            can_act = world.on_their_way or any(me.phase == ARMED for me in world.workers)
            if world.effects:
                yield world, (record.claim.number, True, False)
            if not (world.effects or can_act) or self.cast.lying_operators:
                for clean in (False, True):
                    yield world, (record.claim.number, False, clean)

    def supervisor_moves(self, world):
        """It may take a live owner for dead. Fencing has to make even that harmless."""
        record = self.records[world.record]
        if not world.supervisor:
            if record.state is RUNNING:
                yield world, record.claim.number
            return
        yield world, 0
        for kind in (InterruptionKind.PROCESS_EXIT, InterruptionKind.UNKNOWN):
            for clean in {False, LEAKED not in world.on_their_way}:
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
        for _, others in each_with_others(world.on_their_way):
            yield world._replace(on_their_way=others)  # it is lost
            yield world._replace(on_their_way=others, effects=world.effects + 1)
        if self.cast.leases:
            yield self.write(world, "expire")
        if self.cast.reconcilers:
            yield self.write(world, "use receipt")
        if self.cast.administrator:
            yield self.write(world, "withdraw")
            yield self.write(world, "restore")
