"""Coverage-guided fuzzing of what reads foreign bytes. Only the documented errors may escape.

Run `python -m tests.search.fuzz wire -max_total_time=180 -seed=1`, or `protocol` for `wire`.
It needs the `search` dependency group. Other arguments go to libFuzzer.
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["recovery_evidence", "tests"]):
    from tests.search.fuzz_targets import TARGETS

if __name__ == "__main__":
    logging.disable()
    target, samples = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, sample in enumerate(samples()):
            Path(corpus, str(number)).write_bytes(sample)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], target)
        atheris.Fuzz()
