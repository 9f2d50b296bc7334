"""The manual's SMTP watcher against aiosmtpd. The server's list of deliveries is the truth."""

import smtplib
from contextlib import suppress

import pytest

from recovery_evidence.recording import AlreadyCompletedError, QuarantinedError
from recovery_evidence.testing import check_tcp
from tests.support.docs import run_block
from tests.support.journals import COMPLETED, QUARANTINED, READY
from tests.support.mail_server import MailServer
from tests.support.sdks import quick_checks

ANN, BOB = "ann@example.com", "bob@example.com"


@pytest.fixture
def page():
    """The names that the example defines. Its own mail went to another server."""
    with MailServer() as server:
        names = {"SMTP_ADDRESS": server.address}
        run_block("watchers.md", "class MarkingSMTP", names)
    assert server.delivered == [ANN]
    return names


def state(page, recipient):
    return page["journal"].operation(f"invite-18-{recipient}").state


@pytest.mark.parametrize("fault", ["refused", f"defer {ANN}", "451 to DATA", "451 to the message"])
def test_a_mail_that_the_server_did_not_take_is_sent_again(page, fault):
    with MailServer(fault) as server:
        page["SMTP_ADDRESS"] = server.address
        with pytest.raises(OSError) as caught:  # noqa: PT011
            page["invite"](18, ANN)
        assert (server.delivered, state(page, ANN)) == ([], READY)
        assert page["journal"].retry_if()(caught.value)
        server.open()
        page["invite"](18, ANN)
    assert (server.delivered, state(page, ANN)) == ([ANN], COMPLETED)


def test_a_mail_that_may_have_been_taken_is_never_sent_again(page):
    with MailServer("deliver, hang up") as server:
        page["SMTP_ADDRESS"] = server.address
        for error in (smtplib.SMTPServerDisconnected, QuarantinedError):
            with pytest.raises(error):
                page["invite"](18, ANN)
    assert (server.delivered, state(page, ANN)) == ([ANN], QUARANTINED)


def test_each_of_two_recipients_gets_one_mail_though_one_is_deferred(page):
    with MailServer(f"defer {BOB}") as server:
        page["SMTP_ADDRESS"] = server.address
        page["invite"](18, ANN)
        with pytest.raises(smtplib.SMTPRecipientsRefused):
            page["invite"](18, BOB)
        with pytest.raises(AlreadyCompletedError):
            page["invite"](18, ANN)
        page["invite"](18, BOB)
    assert server.delivered == [ANN, BOB]


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:check_tcp. the client outwaited")
def test_the_smtp_watcher_passes_check_tcp_under_a_blind_retry(page):
    def run(service):
        page["SMTP_ADDRESS"], recipient = service.address, f"{service.name}@example.com"
        with suppress(OSError):
            return page["invite"](18, recipient)
        page["invite"](18, recipient)

    def commits(name):
        return server.delivered.count(f"{name}@example.com")

    with MailServer() as server, quick_checks():
        assert check_tcp(run, server.address, commits=commits).finished >= 2
