"""The `charge` of the engines' pages breaks neither law of `check_http`, however it is called."""

import json
from contextlib import suppress
from datetime import timedelta

import pytest

from recovery_evidence import testing
from recovery_evidence._util import bounds
from tests.support.docs import run_block
from tests.support.journals import COMPLETED

pytestmark = [
    pytest.mark.large,
    pytest.mark.filterwarnings("ignore:check_http. the client outwaited"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def _own_folder_and_short_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(bounds, "MAX_SILENCE_SECONDS", 0.05)


@pytest.fixture
def provider():
    charged = set()

    def answer(request):
        if request.method == "POST":
            charged.add(json.loads(request.body)["order"])
        elif request.path.removeprefix("/charges/") not in charged:
            return 404, {}
        return {"id": "ch_1"}

    return answer


def load(service, *blocks):
    """The names of the first page's block, and then those of each `(page, text)`."""
    names = {"URL": service.url, "JOURNAL": "payments.db", "__name__": "shop"}
    for page, containing in [("integrations/queues.md", "def charge("), *blocks]:
        run_block(page, containing, names)
    return names


def test_the_charge_of_the_engines_page_passes_check_http_with_crashes(provider):
    def run(service):
        load(service)["charge"](service.name)

    report = testing.check_http(run, provider, crashes=True)
    # A write that left and never committed stays held, as this recipe has no `void`.
    assert report.cases > report.finished >= report.cases / 2


def test_the_celery_task_passes_check_http_with_crashes(provider):
    pytest.importorskip("celery.app.trace")  # or each fork would load it again

    def run(service):
        task = load(service, ("integrations/queues.md", "task_class"))["charge_order"]
        task.apply((service.name,)).get()

    report = testing.check_http(run, provider, crashes=True)
    assert report.finished >= report.cases / 2


def test_a_charge_that_the_periodic_job_sends_again_passes_check_http(provider):
    def run(service):
        names = load(service, ("guide/leases.md", "def send_again("))
        names["timedelta"] = lambda minutes: timedelta(0)
        with names["client"], names["journal"] as journal:
            with suppress(Exception):
                names["charge"](service.name)
            # Orders of earlier cases are left alone, or their charges would count in this one.
            names["send_again"](
                journal, "charge-", lambda order: order == service.name and names["charge"](order)
            )
            assert journal.operation(f"charge-{service.name}").state is COMPLETED

    report = testing.check_http(run, provider, crashes=True)
    assert report.finished >= report.cases / 2
