"""smtplib as it comes, against aiosmtpd. The server's list of deliveries is the truth."""

import smtplib
from contextlib import suppress

import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal, NotDoneError
from recovery_evidence.testing import check_tcp
from tests.support.deliveries import DONE, REFUSED, deliver
from tests.support.journals import QUARANTINED, READY
from tests.support.mail_server import MailServer

ANN, BOB = "ann@example.com", "bob@example.com"
NOT_TAKEN = ["refused", f"defer {ANN}", "451 to DATA", "451 to the message"]


def mail(address, recipient=ANN):
    with smtplib.SMTP(*address, local_hostname="localhost", timeout=20) as smtp:
        smtp.sendmail("shop@example.com", [recipient], "Subject: Shipped\r\n\r\ns3cret")


def swallow(address, recipient=ANN):
    try:
        mail(address, recipient)
    except OSError as error:
        return error


@pytest.mark.parametrize("send", [mail, swallow])
@pytest.mark.parametrize("fault", NOT_TAKEN)
def test_a_mail_that_the_server_did_not_take_is_sent_again(fault, send):
    with MailServer(fault) as server:
        state, error = deliver(lambda: send(server.address), watched_clients)
        assert (state, server.delivered, error is NotDoneError) == (READY, [], send is swallow)
        assert deliver(lambda: send(server.open().address), watched_clients) == DONE
    assert server.delivered == [ANN]


@pytest.mark.parametrize("send", [mail, swallow])
def test_a_mail_whose_reply_is_lost_is_never_sent_again(send):
    with MailServer("deliver, hang up") as server:
        state, _ = deliver(lambda: send(server.address), watched_clients, times=2)
    assert (server.delivered, state) == ([ANN], QUARANTINED)


@pytest.mark.parametrize(
    ("fault", "ending"), [*((each, DONE) for each in NOT_TAKEN), ("deliver, hang up", REFUSED)]
)
def test_a_loop_may_resend_a_greylisted_mail_but_not_one_in_doubt(run, fault, ending):
    with MailServer(fault) as server:
        assert run(lambda: swallow(server.address) and mail(server.open().address)) == ending
    assert server.delivered == [ANN]


def test_a_mail_to_one_does_not_mend_a_deferred_mail_to_another(run):
    with MailServer(f"defer {ANN}") as server:
        ending = run(lambda: [swallow(server.address, each) for each in (ANN, BOB)])
    assert (ending, server.delivered) == ((QUARANTINED, NotDoneError), [BOB])


def test_a_loop_that_starts_over_does_not_mail_its_first_recipient_again(run):
    with MailServer(f"defer {BOB}") as server:
        assert run(lambda: [swallow(server.address, each) for each in (ANN, BOB, ANN)]) == REFUSED
    assert server.delivered == [ANN]


@pytest.mark.large
def test_a_mail_under_a_blind_retry_passes_check_tcp():
    @MemoryJournal().once("invite-{recipient}", watched_clients, intent=None)
    def invite(address, recipient) -> None:
        mail(address, recipient)

    def run(service):
        with suppress(OSError):
            return invite(service.address, f"{service.name}@example.com")
        invite(service.address, f"{service.name}@example.com")

    def commits(name):
        return server.delivered.count(f"{name}@example.com")

    with MailServer() as server:
        assert check_tcp(run, server.address, commits=commits).finished >= 2


def test_the_evidence_of_a_refused_quit_says_that_it_was_sent(journal):
    class RefusesQuit(MailServer):
        async def handle_QUIT(self, *_):
            return "421 closing"

    with RefusesQuit() as server:
        assert deliver(lambda: mail(server.address), journal=journal).state is QUARANTINED
    causes = journal.operation("work").evidence.causes
    told = [each.message for each in causes if each.name == "Request"]
    assert told == ["DATA 127.0.0.1: 250", "QUIT 127.0.0.1: 421"]
