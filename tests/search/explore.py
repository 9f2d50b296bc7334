"""Visit every state that the real state machine can reach, with every interleaving and crash.

Run `python -m tests.search.explore`; `--only` picks casts, and `world.py` has the rules.
A fault is printed with its shortest history. `--diagram` prints the transitions that were seen.
"""

import argparse
import collections
import itertools

from tests.search.journal import DIGESTS
from tests.search.world import Cast, Rules
from tests.support.journals import COMPLETED, READY, WITHDRAWN

# The ways in which a state can break a law.
DUPLICATE = "repeat an effect"
WRONGLY_READY = "are ready after an effect"
WRONGLY_COMPLETED = "are completed without an effect"
FALSE_SUCCESS = "let a call succeed without an effect"
FOREIGN_RESULT = "gave a call the result of another intent"
UNREADABLE = "have a row that does not read as it was written"
DEAD_END = "have no way out"

PEOPLE = Cast(3, operators=2, supervisor=True, administrator=True, untidy_owners=True)
# With nobody on call, a way out has to be one that needs no person.
UNATTENDED = Cast(3, leases=True, reconcilers=2, lost_writes=True)
ATTENDED = Cast(2, leases=True, reconcilers=1, operators=1)
UNTIDY = ATTENDED._replace(untidy_owners=True, lost_writes=True)
# A receipt that follows a void is held for a person, so these owners store none.
LATE_COMMITS = UNATTENDED._replace(attempts=2, late_commits=True, early_receipts=False)
AMENDING = ATTENDED._replace(late_commits=True, amendable=True)
ADDING_AN_INTENT = ATTENDED._replace(adding_an_intent=True)
# Some transitions follow only a false finding.
LIARS = PEOPLE._replace(attempts=2, operators=1, lying_operators=True)

# The test suite explores these.
CASTS = {
    "people": PEOPLE,
    "unattended": UNATTENDED,
    "untidy": UNTIDY,
    "late-commits": LATE_COMMITS,
    "amending": AMENDING,
    "adding-an-intent": ADDING_AN_INTENT,
}
LARGE_CASTS = {
    "unattended-longer": UNATTENDED._replace(attempts=5),
    "late-commits-longer": LATE_COMMITS._replace(attempts=3),
    "amending-longer": LATE_COMMITS._replace(attempts=3, reconcilers=1, amendable=True),
    "untidy-amending": UNTIDY._replace(late_commits=True, amendable=True),
    "adding-an-intent-late": ADDING_AN_INTENT._replace(late_commits=True, lost_writes=True),
}


class Explorer:
    def __init__(self, cast):
        self.rules = Rules(cast)
        self.worlds = {self.rules.first: 0}
        self.reached_from = [None]  # for each world, the one before it on a shortest way there
        self.parents = collections.defaultdict(list)

    def visit(self):
        """Yield each world once, the nearest first."""
        worlds, queue = self.worlds, collections.deque(self.worlds)
        while queue:
            yield (world := queue.popleft())
            number, moves = worlds[world], set(self.rules.moves(world)) - {None, world}
            for after in (*moves, *self.rules.losses(world)):
                if after not in worlds:
                    worlds[after] = len(worlds)
                    self.reached_from.append(world)
                    queue.append(after)
            for after in moves:  # a lost write is no way out
                self.parents[worlds[after]].append(number)

    def explore(self):
        collections.deque(self.visit(), maxlen=0)
        return self

    def state(self, world):
        return self.rules.records[world.row].state

    def faults_of(self, world):
        """An accepted request counts as an effect. If a void cancels it, a later world shows."""
        record, effects = self.rules.records[world.row], world.sure_effects()
        if len(effects) > 1:
            yield DUPLICATE
        if record.state is READY and effects:
            yield WRONGLY_READY
        if record.state is COMPLETED:
            intent = record.claim.intent or DIGESTS["A"]  # a call that names none is for A
            if intent not in map(DIGESTS.get, effects):
                yield WRONGLY_COMPLETED
        if any(content not in effects for content in world.promised):
            yield FALSE_SUCCESS
        if world.took_foreign_result:
            yield FOREIGN_RESULT
        if world.row in self.rules.journal.unreadable:
            yield UNREADABLE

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

    def search(self):
        """Yield each fault with its world. Dead ends come last, since they need every world."""
        for world in self.visit():
            for fault in self.faults_of(world):
                yield fault, world
        for world in self.dead_ends():
            yield DEAD_END, world

    def faults(self):
        """The shortest history of each kind of fault."""
        nearest = {}
        for fault, world in self.search():
            nearest.setdefault(fault, world)
        return {fault: self.history(world) for fault, world in nearest.items()}

    def history(self, world):
        """A line for each move on the way to this world, with all that the move changed."""
        way = [world]
        while before := self.reached_from[self.worlds[way[0]]]:
            way.insert(0, before)
        return "\n".join(itertools.starmap(self.describe_move, itertools.pairwise(way)))

    def describe_move(self, before, after):
        changes = [
            f"{field}: {brief(new)}"
            for field, old, new in zip(after._fields, before, after, strict=True)
            if old != new and field not in ("row", "fallbacks", "starts")
        ]
        if after.row in before.fallbacks:
            changes.insert(0, f"writes are lost -> {self.state(after).name}")
        elif after.row != before.row:
            events = " or ".join(sorted(self.rules.journal.events[before.row, after.row]))
            changes.insert(0, f"{events} -> {self.state(after).name}")
        return "    " + "; ".join(changes)


def brief(value):
    """A value without the fields that have their default, and without members that are idle."""
    if defaults := getattr(value, "_field_defaults", None):
        fields = value._asdict().items()
        return " ".join(f"{name}={each!r}" for name, each in fields if each != defaults.get(name))
    if isinstance(value, tuple):
        return "[" + ", ".join(filter(None, map(brief, value))) + "]"
    return str(value)


def diagram(explorers):
    transitions = collections.defaultdict(set)
    for explorer in explorers:
        for states, events in explorer.rules.journal.transitions.items():
            transitions[states] |= events
    lines = [
        f"    {before.name} --> {after.name}: {', '.join(sorted(events))}"
        for (before, after), events in transitions.items()
    ]
    return "\n".join(["stateDiagram-v2", "    [*] --> READY", *sorted(lines)])


def report(name, cast):
    explorer = Explorer(cast)
    faults = explorer.faults()
    print(f"{name}: {len(explorer.worlds):,} states; {len(faults)} kinds of fault")
    for fault, history in faults.items():
        print(f"  Some {fault}:\n{history}")
    return bool(faults)


if __name__ == "__main__":
    casts = CASTS | LARGE_CASTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=casts, default=list(casts))
    parser.add_argument("--diagram", action="store_true")
    options = parser.parse_args()
    if options.diagram:
        print(diagram(Explorer(cast).explore() for cast in (*CASTS.values(), LIARS)))
    else:
        raise SystemExit(sum(report(name, casts[name]) for name in options.only) > 0)
