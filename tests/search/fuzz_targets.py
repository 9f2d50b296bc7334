"""What must hold for any bytes. atheris and Hypothesis both drive these."""

import io
import json
from contextlib import suppress
from importlib.resources import files
from types import SimpleNamespace

from recovery_evidence import decide, wire
from recovery_evidence.adapters.process._child import Launch
from recovery_evidence.adapters.process._observer import Observer
from recovery_evidence.recording import MemoryJournal, manual
from tests.support import BEFORE, SAFE

SAFE_FACTS = {"context_closed": True, "resources_reclaimed": True, "evidence_finalized": True}


def read_all(file):
    records = []
    try:
        records.extend(wire.read(file))
    except wire.WireError:
        return records, False
    return records, True


def check_wire(data):
    records, whole = read_all(io.BytesIO(data))
    source = io.BytesIO(data)
    trickle = SimpleNamespace(read=lambda size: source.read(min(size, 7 + len(data) // 20)))
    trickled, trickled_whole = read_all(trickle)
    # A byte that cannot be decoded also stops the records that were read together with it.
    assert (trickled_whole, trickled if whole else trickled[: len(records)]) == (whole, records)
    for record in records:
        assert wire.loads(wire.dumps(record)) == record
    with suppress(wire.WireError):
        outcome = wire.loads_outcome(data)
        assert wire.loads_outcome(wire.dumps(outcome)) == outcome
    try:
        evidence = wire.loads(data)
    except wire.WireError:
        return
    assert (records, whole) == ([evidence], True)
    if decide(evidence) is SAFE:
        text = data.decode(json.detect_encoding(data)).strip(" \t\r\n\ufeff")
        assert json.loads(text)["cleanup"] == SAFE_FACTS


def wire_samples():
    vectors = json.loads((files("recovery_evidence.wire") / "data" / "vectors.json").read_text())
    texts = [each["text"] for group in list(vectors.values())[1:] for each in group][120:]
    texts += [f"[{texts[0]},\n{texts[8]}]", f"{texts[0]}\r\n{texts[8]}\n"]
    return [text.encode() for text in texts] + [text.encode("utf-16") for text in texts[-2:]]


def check_protocol(data):
    with MemoryJournal().operation("fuzz").attempt(manual) as attempt:
        observer = Observer(attempt, Launch([], None, {}, True), "kill")
        news = {"status": -9, "killed": True, "reclaimed": True}

        def run(*_):
            step = 1 + len(data) % 11
            for at in range(0, len(data), step):
                observer._on_data(data[at : at + step])

        child = observer.child = SimpleNamespace(supervisor_said=news, run=run, reply=lambda: True)
        child.may_have_started, child.stopping, child.timed_out = True, False, False
        child.stop = lambda: setattr(child, "stopping", True)
        observer.watch(1)
        outcome = observer.outcome(None)
    assert wire.loads_outcome(wire.dumps(outcome)) == outcome
    if outcome.evidence.effect is BEFORE:  # then every line was whole, and harmless
        *lines, rest = data.split(b"\n")
        assert not rest
        assert all(line.startswith((b"point ", b"failed ")) for line in lines)


def protocol_samples():
    return [b"point a\neffect\r\ndone\n", "failed é\npoint kill\neffect\n".encode(), b"x" * 1040]


TARGETS = {"wire": (check_wire, wire_samples), "protocol": (check_protocol, protocol_samples)}
