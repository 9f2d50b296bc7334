"""An order service that charges a card, ships the goods, and refunds if shipping is refused.

`Orders.place` may be called any number of times for one order, from any process, and may be killed
at any line. Each of its three effects happens at most once, and a later call finishes the rest.

app.py puts it behind FastAPI. To run test_service.py, install fastapi, httpx, pytest and this
library with the extra `testing`, and run `pytest` in this folder.
"""

import os
from decimal import Decimal
from typing import Any

import httpx
from pydantic import BaseModel

from recovery_evidence.adapters import http_rules, watched_clients
from recovery_evidence.recording import (
    DeferredJournal,
    Found,
    Snapshot,
    open_journal,
    require_attempt,
)

# The decorators below need a journal at import. The real one is opened by the first order.
journal = DeferredJournal(lambda: open_journal(os.environ["JOURNAL"]))


class Order(BaseModel):
    id: str
    total: Decimal
    address: str


class Charge(BaseModel):
    id: str


class Shipment(BaseModel):
    tracking: str


class ShippingRefused(BaseModel):
    reason: str


Shipping = Shipment | ShippingRefused


class Refund(BaseModel):
    id: str


class Outcome(BaseModel):
    charge: Charge
    shipping: Shipping
    refund: Refund | None = None


class CardDeclined(Exception):
    """Nothing was charged, and the customer may try another card."""


# The provider documents that it has done nothing when it answers 402 or 429.
rules = http_rules(not_processed=lambda response: response.status in (402, 429))


# When a step's outcome is unknown, `once` calls `void` and then `find`, with that step's arguments.
# They rely on two things that this provider documents. Its searches show every commit at once, and
# it refuses a reference that was voided, even one that it has not seen yet.


def void(held: Snapshot, self: "Orders", *arguments: Any, **keywords: Any) -> bool:
    self.client.post("/voids", json={"reference": held.reference}).raise_for_status()
    return True


def find_charge(held: Snapshot, self: "Orders", order: Order, card: str) -> Found[Charge] | None:
    rows = self.search("/charges", order=order.id, card=card)
    return Found(Charge(**rows[0])) if rows else None


def find_shipment(held: Snapshot, self: "Orders", order: Order) -> Found[Shipping] | None:
    rows = self.search("/shipments", order=order.id)
    return Found(Shipment(**rows[0])) if rows else None


def find_refund(held: Snapshot, self: "Orders", charge: Charge) -> Found[Refund] | None:
    rows = self.search("/refunds", charge=charge.id)
    return Found(Refund(**rows[0])) if rows else None


class Orders:
    def __init__(self, client: httpx.Client) -> None:
        self.client = client

    def place(self, order: Order, card: str) -> Outcome:
        """A plain function. When it runs again, each step that is done gives its stored result."""
        charge = self.charge(order, card)
        shipping = self.ship(order)
        refund = self.refund(charge) if isinstance(shipping, ShippingRefused) else None
        return Outcome(charge=charge, shipping=shipping, refund=refund)

    # `find_charge` looks for this card's charge, so the card is part of the intent. While one card
    # is in doubt, another is refused. After a decline, `amendable` lets the next one in.
    @journal.once(
        "charge-{order.id}",
        watched_clients,
        rules,
        intent="{order.total} {card}",
        amendable=True,
        lease=60,
        find=find_charge,
        void=void,
    )
    def charge(self, order: Order, card: str) -> Charge:
        response = self.post("/charges", order=order.id, total=str(order.total), card=card)
        if response.status_code == 402:
            raise CardDeclined  # raised, since a new try can mend it
        return Charge(**response.raise_for_status().json())

    @journal.once(
        "ship-{order.id}",
        watched_clients,
        rules,
        intent="{order.address}",
        lease=60,
        find=find_shipment,
        void=void,
    )
    def ship(self, order: Order) -> Shipping:
        response = self.post("/shipments", order=order.id, address=order.address)
        if response.status_code == 422:
            # Returned, and so stored. A later call must not ship goods that have been refunded.
            return ShippingRefused(**response.json())
        return Shipment(**response.raise_for_status().json())

    @journal.once(
        "refund-{charge.id}", watched_clients, rules, lease=60, find=find_refund, void=void
    )
    def refund(self, charge: Charge) -> Refund:
        return Refund(**self.post("/refunds", charge=charge.id).raise_for_status().json())

    def post(self, path: str, **fields: str) -> httpx.Response:
        """Each write carries the attempt's reference, so that `void` can cancel it."""
        return self.client.post(path, json={"reference": require_attempt().reference, **fields})

    def search(self, path: str, **fields: str) -> list[dict[str, str]]:
        return list(self.client.get(path, params=fields).raise_for_status().json())
