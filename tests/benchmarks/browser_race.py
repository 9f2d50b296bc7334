"""Race each kind of interruption against a submitting click, in real Chromium.

Run `python -m tests.benchmarks.browser_race`. It fails if a case with a commit came out safe.
"""

import argparse
import collections
import logging
import random
import sys

from recovery_evidence.recording import MemoryJournal, OperationState
from tests.support.browsers import KINDS, Driver, race

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=60, help="for each kind, half in each API")
    options = parser.parse_args()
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
                    commits = race(driver, operation, kind, delay, manual_marks=case % 2 == 0)
                    tallies[kind].update(
                        cases=1,
                        committed=int(commits > 0),
                        wrong=int(commits > 0 and operation.state is OperationState.READY),
                        named=int(operation.evidence.kind is kind),
                    )
    print("| Interruption | Cases | Committed | Committed and safe | Right kind |")
    print("|---|--:|--:|--:|--:|")
    for kind, tally in tallies.items():
        print("| `{}` | {cases} | {committed} | {wrong} | {named} |".format(kind.name, **tally))
    sys.exit(any(tally["wrong"] for tally in tallies.values()))
