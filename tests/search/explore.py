"""Visit every state that the real state machine can reach, with every interleaving and crash.

Run `python -m tests.search.explore`; `--only` picks casts, and `world.py` has the rules.
`--diagram` prints the transitions that were seen.
"""

import argparse
import collections

from tests.search.world import Cast, Rules
from tests.support.journals import COMPLETED, READY, WITHDRAWN

# The test suite explores these. With nobody on call, a way out has to be one that needs no person.
CASTS = {
    "people": Cast(3, operators=2, supervisor=True, administrator=True, untidy_owners=True),
    "unattended": Cast(3, leases=True, reconcilers=2, lost_writes=True),
    "untidy": Cast(
        2, leases=True, reconcilers=1, operators=1, untidy_owners=True, lost_writes=True
    ),
}
LARGE_CASTS = {"unattended-longer": CASTS["unattended"]._replace(attempts=5)}
# Some transitions follow only a false finding.
LIARS = CASTS["people"]._replace(attempts=2, operators=1, lying_operators=True)


class Explorer:
    def __init__(self, cast):
        self.rules = Rules(cast)
        self.worlds = {self.rules.first: 0}
        self.parents = collections.defaultdict(list)

    def visit(self):
        """Yield each world once, the nearest first."""
        worlds, queue = self.worlds, collections.deque(self.worlds)
        while queue:
            yield (world := queue.popleft())
            number, moves = worlds[world], set(self.rules.moves(world)) - {None}
            for after in (*moves, *self.rules.losses(world)):
                if after not in worlds:
                    worlds[after] = len(worlds)
                    queue.append(after)
            for after in moves:  # a lost write is no way out
                self.parents[worlds[after]].append(number)

    def explore(self):
        collections.deque(self.visit(), maxlen=0)
        return self

    def state(self, world):
        return self.rules.records[world.record].state

    def repeats_an_effect(self, world):
        return world.effects > 1

    def is_wrongly_ready_or_completed(self, world):
        return (self.state(world), world.effects > 0) in ((READY, True), (COMPLETED, False))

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

    def faults(self):
        return {
            "repeat an effect": list(filter(self.repeats_an_effect, self.worlds)),
            "are wrongly ready or completed": list(
                filter(self.is_wrongly_ready_or_completed, self.worlds)
            ),
            "have no way out": self.dead_ends(),
        }


def diagram(explorers):
    transitions = collections.defaultdict(set)
    for explorer in explorers:
        for states, events in explorer.rules.transitions.items():
            transitions[states] |= events
    lines = [
        f"    {before.name} --> {after.name}: {', '.join(sorted(events))}"
        for (before, after), events in transitions.items()
    ]
    return "\n".join(["stateDiagram-v2", "    [*] --> READY", *sorted(lines)])


def report(name, cast):
    explorer = Explorer(cast).explore()
    faults = explorer.faults()
    counts = ", ".join(f"{len(worlds)} {label}" for label, worlds in faults.items())
    print(f"{name}: {len(explorer.worlds):,} states; {counts}", flush=True)
    for label, worlds in faults.items():
        for world in worlds[:1]:
            print(f"  {label}: {world}\n    {explorer.rules.records[world.record]}")
    return any(faults.values())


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
