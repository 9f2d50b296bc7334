"""What the browser's relay needs in order to send for an attempt. It is not public."""

from ._live.attempt import Attempt, owner_of
from ._sending.exchange import Exchange as Exchange
from ._sending.hop import Sender as Sender
from ._sending.ledger import ledger_of
from ._sending.libraries.httpx import mark_if_unknown as mark_if_unknown
from ._sending.places import Place as Place
from ._sending.request import READ_METHODS as READ_METHODS
from ._sending.request import HeaderPairs as HeaderPairs
from ._sending.request import Headers as Headers
from ._sending.request import Identity as Identity
from ._sending.request import make_request as make_request
from ._sending.rules import rules_of as rules_of
from ._threads import run_blocking as run_blocking


def place_of(attempt: Attempt) -> Place:
    """A page's requests are the attempt's own work, whichever thread sends them."""
    return Place(ledger_of(attempt))


def has_standing_mark(attempt: Attempt) -> bool:
    return owner_of(attempt).has_standing_mark
