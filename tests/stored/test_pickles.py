"""Queues keep our values and errors as pickles, so those of release 0.1 must still load."""

import pickle

from recovery_evidence import QuarantineReason
from recovery_evidence.recording import SqliteJournal, manual
from tests.support import QUARANTINE, STORED
from tests.support.journals import QUARANTINED


def test_pickles_of_the_first_release_load_whole(golden):
    old = pickle.loads((STORED / "values-0.1.pickle").read_bytes())
    held = SqliteJournal(golden).operation("held")
    assert old["evidence"] == held.evidence
    assert (old["state"], old["verdict"], old["manual"]) == (QUARANTINED, QUARANTINE, manual)
    assert old["result"].outcome.evidence == held.evidence
    assert list(map(str, old["errors"])) == old["messages"]
    quarantined, completed, running, *_ = old["errors"]
    assert (quarantined.operation, quarantined.evidence) == ("held", held.evidence)
    assert quarantined.reasons == (QuarantineReason.EFFECT_MAY_HAVE_COMMITTED,)
    assert (completed.receipt, running.retry_after) == ("ch_123", None)
    again = pickle.dumps([old["errors"], held.history])
    assert pickle.loads(again)[1] == held.history
    assert b"recording._" not in again
