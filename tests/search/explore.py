"""Visit every state that the real state machine can reach, with every interleaving and crash.

Two workers, a supervisor and two operators share one operation for three attempts. Looking and
acting are separate steps, so everyone can act on a stale view. The world counts effects itself.
Run `python -m tests.search.explore`; `--diagram` prints the transitions that were seen.
"""

import argparse
import collections
from functools import cache
from typing import NamedTuple

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import AttemptRefusedError, StateConflictError
from recovery_evidence.recording._core import machine
from recovery_evidence.recording._core.model import Claim, Ending
from tests.support import CLEAN, LEAKY
from tests.support.journals import COMPLETED, QUARANTINED, READY, RUNNING, WITHDRAWN

NAME = "op"
FACTS = (LEAKY, CLEAN)

# A worker is (phase, attempt). LEFTOVER has ended, but left something that may yet commit.
IDLE, CLAIMED, ARMED, DONE, LEFTOVER = range(5)
RESTING = (IDLE, 0)
NO_VIEW = ()


class World(NamedTuple):
    record: int  # an index into Explorer.records
    effects: int
    workers: tuple
    supervisor: int  # the running attempt that it saw, or 0
    operators: tuple  # each NO_VIEW, or a finding: (attempt, committed, clean)


def claim(number):
    return Claim(NAME, number, None, None, number)


def ending(record, number, raised, marked, clean):
    return machine.end(
        record, claim(number), Ending(raised, marked, FACTS[clean], InterruptionKind.ERROR)
    )


STEPS = {
    "start": lambda record, n: machine.start(record, Claim(NAME, 1, None, None, n), 0),
    "mark": lambda record, n: machine.mark(record, claim(n), False),
    "count mark": lambda record, n: machine.count_mark(record, claim(n)),
    "receipt": lambda record, n: machine.set_receipt(record, claim(n), "receipt"),
    "end": ending,
    "recover": lambda record, n, kind, clean: machine.recover(
        record, NAME, n, kind, FACTS[clean], ""
    ),
    "resolve": lambda record, n, committed, clean: machine.resolve(
        record, NAME, n, committed, "", CLEAN if clean else None, None
    ),
    "withdraw": lambda record: machine.withdraw(record, NAME),
    "restore": machine.restore,
}


class Explorer:
    """With `honest=False`, operators also say "not committed" when that is false."""

    def __init__(self, attempts=3, honest=True):
        self.attempts, self.honest = attempts, honest
        self.records = [machine.NEW]
        self.indexes = {machine.NEW: 0}
        self.transitions = collections.defaultdict(set)
        self.step = cache(self.step)
        self.parents = collections.defaultdict(list)
        self.worlds = {}

    def step(self, index, name, *arguments):
        """The next record's index, or None if the machine refused."""
        before = self.records[index]
        try:
            after, event = STEPS[name](before, *arguments)
        except (AttemptRefusedError, StateConflictError):
            return None
        if after.state is not before.state:
            self.transitions[before.state, after.state].add(event.name)
        if after not in self.indexes:
            self.indexes[after] = len(self.records)
            self.records.append(after)
        return self.indexes[after]

    def worker_moves(self, index, effects, phase, number):
        """Yields (record, effects, worker). A record of None is a refusal, and no move."""
        if phase == IDLE:
            last = self.records[index].claim
            number = last.number + 1 if last else 1
            if number <= self.attempts:
                yield self.step(index, "start", number), effects, (CLAIMED, number)
            return
        yield index, effects, RESTING  # a crash
        if phase == LEFTOVER:
            yield index, effects + 1, RESTING
            return
        for clean in (False, True):
            after = (LEFTOVER, 0) if phase == ARMED and not clean else RESTING
            yield self.step(index, "end", number, True, phase != CLAIMED, clean), effects, after
            if phase != ARMED:  # a block succeeds only if it did its effect, or never meant to
                yield self.step(index, "end", number, False, phase == DONE, clean), effects, RESTING
        if phase == CLAIMED:
            yield self.step(index, "mark", number), effects, (ARMED, number)
            yield self.step(index, "count mark", number), effects, (CLAIMED, number)
        elif phase == ARMED:
            yield index, effects + 1, (DONE, number)
            yield index, effects, (CLAIMED, number)  # the mark is refuted
        else:
            yield self.step(index, "receipt", number), effects, (DONE, number)

    def supervisor_moves(self, world):
        """It may take a live owner for dead. Fencing has to make even that harmless."""
        record = self.records[world.record]
        if not world.supervisor:
            if record.state is RUNNING:
                yield world._replace(supervisor=record.claim.number)
            return
        yield world._replace(supervisor=0)
        for kind in (InterruptionKind.PROCESS_EXIT, InterruptionKind.UNKNOWN):
            for clean in (False, True):
                after = self.step(world.record, "recover", world.supervisor, kind, clean)
                yield world._replace(record=after, supervisor=0)

    def operator_moves(self, world, view):
        """Yields (record, view)."""
        record = self.records[world.record]
        if view != NO_VIEW:
            yield world.record, NO_VIEW
            yield self.step(world.record, "resolve", *view), NO_VIEW
        elif record.state is QUARANTINED:
            can_act = any(phase in (ARMED, LEFTOVER) for phase, _ in world.workers)
            if world.effects:
                yield world.record, (record.claim.number, True, False)
            if not (world.effects or can_act) or not self.honest:
                for clean in (False, True):
                    yield world.record, (record.claim.number, False, clean)

    def moves(self, world):
        # The two workers are alike, and so are the two operators: sorting merges mirror images.
        for me, other in (world.workers, world.workers[::-1]):
            for record, effects, me_after in self.worker_moves(world.record, world.effects, *me):
                workers = tuple(sorted((me_after, other)))
                yield World(record, effects, workers, world.supervisor, world.operators)
        yield from self.supervisor_moves(world)
        for me, other in (world.operators, world.operators[::-1]):
            for record, view in self.operator_moves(world, me):
                yield world._replace(record=record, operators=tuple(sorted((view, other))))
        for name in ("withdraw", "restore"):
            yield world._replace(record=self.step(world.record, name))

    def explore(self):
        first = World(0, 0, (RESTING, RESTING), 0, (NO_VIEW, NO_VIEW))
        self.worlds[first] = 0
        queue = collections.deque([first])
        while queue:
            world = queue.popleft()
            for after in set(self.moves(world)):
                if after.record is not None:
                    if after not in self.worlds:
                        self.worlds[after] = len(self.worlds)
                        queue.append(after)
                    self.parents[self.worlds[after]].append(self.worlds[world])
        return self

    def state(self, world):
        return self.records[world.record].state

    def duplicates(self):
        return [world for world in self.worlds if world.effects > 1]

    def wrongly_ready_or_completed(self):
        wrong = {(READY, True), (COMPLETED, False)}
        return [world for world in self.worlds if (self.state(world), world.effects > 0) in wrong]

    def dead_ends(self):
        """Held states from which no true statement leads on. Withdrawal does not count."""
        free = {n for world, n in self.worlds.items() if self.state(world) in (READY, COMPLETED)}
        queue = list(free)
        while queue:
            new = set(self.parents[queue.pop()]) - free
            free |= new
            queue += new
        return [
            w for w, n in self.worlds.items() if n not in free and self.state(w) is not WITHDRAWN
        ]

    def diagram(self):
        lines = [
            f"    {before.name} --> {after.name}: {', '.join(sorted(events))}"
            for (before, after), events in self.transitions.items()
        ]
        return "\n".join(["stateDiagram-v2", "    [*] --> READY", *sorted(lines)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diagram", action="store_true")
    if parser.parse_args().diagram:
        print(Explorer(attempts=2, honest=False).explore().diagram())
    else:
        explorer = Explorer().explore()
        faults = {
            "repeat an effect": explorer.duplicates(),
            "are wrongly ready or completed": explorer.wrongly_ready_or_completed(),
            "have no way out": explorer.dead_ends(),
        }
        print(f"{len(explorer.worlds):,} states")
        for label, worlds in faults.items():
            print(len(worlds), label, *worlds[:1])
        raise SystemExit(any(faults.values()))
