"""The order service against a fake provider, first by example and then under every fault."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from app import create_app
from fastapi.testclient import TestClient
from service import journal

from recovery_evidence.recording import SqliteJournal
from recovery_evidence.testing import check_http


class Provider(HTTPServer):
    """Keeps a row for each charge, shipment and refund. It notices no duplicate."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows = {"/charges": [], "/shipments": [], "/refunds": [], "/voids": []}
        self.closed_to = {"the moon"}
        self.is_down_after = None  # the path whose next commit is followed by an outage
        self.is_down = False

    def search(self, path, fields):
        return 200, [row for row in self.rows[path] if fields.items() <= row.items()]

    def commit(self, path, fields):
        if any(void["reference"] == fields["reference"] for void in self.rows["/voids"]):
            return (200, {}) if path == "/voids" else (409, {})
        if fields.get("card") == "expired":
            return 402, {}
        if fields.get("address") in self.closed_to:
            return 422, {"reason": "We do not deliver there."}
        row = fields | {"id": fields["reference"], "tracking": "T-1"}
        self.rows[path].append(row)
        self.is_down = path == self.is_down_after
        return (503, {}) if self.is_down else (200, row)

    def effects(self, order):
        _, charges = self.search("/charges", {"order": order})
        _, shipments = self.search("/shipments", {"order": order})
        ids = [charge["id"] for charge in charges]
        refunds = [row for row in self.rows["/refunds"] if row["charge"] in ids]
        return {"charges": len(charges), "shipments": len(shipments), "refunds": len(refunds)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.answer(self.server.search, url.path, dict(parse_qsl(url.query)))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(self.server.commit, self.path, json.loads(body))

    def answer(self, handle, path, fields):
        status, value = (503, {}) if self.server.is_down else handle(path, fields)
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@pytest.fixture
def provider():
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, args=[0.01], daemon=True).start()
        yield provider
        provider.shutdown()


@pytest.fixture(autouse=True)
def empty_journal(tmp_path):
    with SqliteJournal(tmp_path / "journal.db") as empty, journal.override(empty):
        yield


@pytest.fixture
def shop(provider):
    with TestClient(create_app(provider.url)) as shop:
        yield shop


def place(shop, order="17", card="visa", address="1 High Street"):
    body = {"order": {"id": order, "total": "19.90", "address": address}, "card": card}
    return shop.post("/orders", json=body)


def test_an_order_that_is_placed_twice_is_charged_and_shipped_once(shop, provider):
    first, second = place(shop), place(shop)
    assert first.json() == second.json()
    assert first.json()["shipping"] == {"tracking": "T-1"}
    assert provider.effects("17") == {"charges": 1, "shipments": 1, "refunds": 0}


def test_a_second_card_is_taken_after_a_decline(shop, provider):
    assert place(shop, card="expired").status_code == 402
    assert place(shop, card="visa").status_code == 200
    assert [row["card"] for row in provider.rows["/charges"]] == ["visa"]


def test_a_second_card_is_refused_while_the_first_is_in_doubt(shop, provider):
    provider.is_down_after = "/charges"
    assert place(shop, card="visa").status_code == 503
    provider.is_down, provider.is_down_after = False, None
    assert place(shop, card="amex").status_code == 409
    assert place(shop, card="visa").status_code == 200
    assert provider.effects("17") == {"charges": 1, "shipments": 1, "refunds": 0}


def test_a_refused_shipment_is_refunded_and_never_shipped_later(shop, provider):
    first = place(shop, address="the moon").json()
    assert first["shipping"] == {"reason": "We do not deliver there."}
    provider.closed_to.clear()
    assert place(shop, address="the moon").json() == first
    assert provider.effects("17") == {"charges": 1, "shipments": 0, "refunds": 1}


@pytest.mark.parametrize(
    ("cards", "address"),
    [(["visa"], "1 High Street"), (["expired", "visa"], "the moon")],
    ids=["shipped", "declined, charged and refunded"],
)
def test_no_fault_or_crash_repeats_or_loses_an_effect(provider, cards, address):
    def run(service):
        with TestClient(create_app(service.url)) as shop:
            responses = [place(shop, service.name, card, address) for card in cards]
        responses[-1].raise_for_status()

    report = check_http(
        run,
        provider.url,
        harmless=lambda request: request.path == "/voids",
        commits=provider.effects,
        crashes=True,
    )
    assert report.finished == report.cases
