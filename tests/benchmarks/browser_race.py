"""Race each kind of interruption against a submitting click, in real Chromium.

Run `python -m tests.benchmarks.browser_race`. It fails if a case with a commit came out safe, or if
a case committed twice. With `--by-hand`, the attempts use `manual_marks` and no relay.
"""

import argparse
import collections
import logging
import random
import sys

from recovery_evidence.recording import MemoryJournal, OperationState
from tests.adapters.playwright.shop import Shop
from tests.support.browsers import (
    KINDS,
    Driver,
    forwarding,
    loopback_client,
    race_by_hand,
    race_through,
)
from tests.support.loopback import stay_on_loopback


def commits_of(driver, operation, kind, delay, *, by_hand, tls):
    if by_hand:
        return race_by_hand(driver, operation, kind, delay)
    with Shop(tls=tls) as shop, loopback_client() as client:
        return race_through(driver, forwarding(client), operation, shop, kind, delay)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=20, help="for each kind, half in each API")
    parser.add_argument("--by-hand", action="store_true", help="without the relay")
    options = parser.parse_args()
    stay_on_loopback()
    logging.getLogger("recovery_evidence").setLevel(logging.ERROR)
    generator, tallies = random.Random(options.seed), collections.defaultdict(collections.Counter)
    for api in ("sync", "async"):
        with Driver(api) as driver:
            for kind in KINDS:
                for case in range(options.cases // 2):
                    operation, delay = (
                        MemoryJournal().operation("order"),
                        generator.uniform(0, 0.03),
                    )
                    commits = commits_of(
                        driver, operation, kind, delay, by_hand=options.by_hand, tls=case % 2 == 0
                    )
                    is_safe = operation.state is OperationState.READY
                    tallies[kind].update(
                        cases=1,
                        committed=int(commits > 0),
                        safe=int(is_safe),
                        wrong=int(commits > 0 and is_safe),
                        twice=int(commits > 1),
                        named=int(operation.evidence.kind is kind),
                    )
    print("| Interruption | Cases | Committed | Safe | Committed and safe | Right kind |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind, tally in tallies.items():
        row = "| `{}` | {cases} | {committed} | {safe} | {wrong} | {named} |"
        print(row.format(kind.name, **tally))
    sys.exit(any(tally["wrong"] or tally["twice"] for tally in tallies.values()))
