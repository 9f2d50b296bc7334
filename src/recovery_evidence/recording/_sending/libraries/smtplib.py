"""smtplib. Each message is a write, which begins at its DATA command."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from typing_extensions import override

from .... import Cause
from ...._util.bounds import MAX_MAIL_BOUNDARIES
from ..._errors import AttemptSealedError
from ..._threads import run_blocking
from ..book import Book
from ..exchange import Exchange
from ..hop import Hop
from ..places import Place, find_place, note_sent_outside
from ..request import Identity, make_request
from ..wrapper import Library, defining_package
from .http_client import Method

# On a connection: the mail that `sendmail` is sending, and the recipients that have had a reply.
_MAIL, _RECIPIENTS = "_recovery_evidence_mail", "_recovery_evidence_recipients"
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_FRESH_HEADER = re.compile(rb"^(date|message-id|dkim-signature):.*(\n[ \t].*)*", re.I | re.M)
_BOUNDARY = re.compile(rb'\bboundary="?([^";\r\n]+)', re.I)


class _Mail(Exchange):
    """All mails have one path, so that any of them mends a failure that names no mail."""

    def __init__(
        self, place: Place, smtp: Any, command: str, recipients: Iterable[str] = (), text: Any = b""
    ) -> None:
        host = quote(str(getattr(smtp, "_host", "")).partition(":")[0] or "smtp", safe="")
        query = quote(ascii(sorted(map(str, recipients))))
        request = make_request(command, f"smtp://{host}/?{query}", (), _lasting_part(text))
        # One server has many names, and a connection does not always know the one that was used.
        super().__init__(place, request, identity=Identity.of(request)._replace(origin="smtp:"))

    @override
    def _new_hop(self, place: Place, identity: Identity) -> Hop:
        hop = super()._new_hop(place, identity)
        hop.is_write = identity.method != "QUIT"
        return hop

    @property
    def is_open(self) -> bool:
        return self.hop is not None and self.hop.status is None and self.hop.failure is None

    def turned_away(self, code: int) -> None:
        if not self._hides_resends:
            self.refute()
        self.answered(code, (), means=400 if 500 <= code < 600 else 429)

    def failed_for_any_mail(self, failure: BaseException) -> None:
        if self._place is not None and self.hop is not None:
            if not self.hop.is_write:  # QUIT has no first byte that we watch, but it was sent
                self.hop.has_left, self.hop.status = True, getattr(failure, "smtp_code", None)
            ledger = self._place.ledger
            cause = Cause.from_exception(failure, describe=ledger.owner.recorder.describe)
            ledger.note(partial(Book.note_failed, mended_by_any_body=True), self.hop, cause)


def _lasting_part(text: object) -> bytes | None:
    """The message without what changes each time that it is built."""
    if isinstance(text, str):
        text = text.encode(errors="surrogatepass")
    if not isinstance(text, (bytes, bytearray)):
        return None
    head, *body = _END_OF_HEAD.split(bytes(text), maxsplit=1)
    lasting = b"\n\n".join([_FRESH_HEADER.sub(b"", head), *body])
    for boundary in _BOUNDARY.findall(lasting)[:MAX_MAIL_BOUNDARIES]:
        lasting = lasting.replace(b"--" + boundary, b"--")
    return _BOUNDARY.sub(b"", lasting)


# Before and after the mails.


def _note_failure(smtp: object, command: str, error: BaseException) -> None:
    if (place := find_place()) is not None:
        with suppress(AttemptSealedError):  # nothing is being sent, so the library's error stands
            _Mail(place, smtp, command).failed_for_any_mail(error)


def _step(command: str, step: Method, smtp: object, /, *arguments: Any, **options: Any) -> Any:
    try:
        return step(*arguments, **options)
    except Exception as error:
        _note_failure(smtp, command, error)
        raise


_prepare = partial(_step, "DATA")
# A failed QUIT leaves no work undone. It is noted since a loop may take it for the mail's failure.
_quit = partial(_step, "QUIT")


def _connect(connect: Method, smtp: object, /, *arguments: Any, **options: Any) -> Any:
    code, text = _prepare(connect, smtp, *arguments, **options)
    if code != 220:
        _note_failure(smtp, "DATA", sys.modules["smtplib"].SMTPConnectError(code, text))
    return code, text


# One mail.


def _send_mail(
    send: Method,
    smtp: object,
    /,
    from_addr: str,
    to_addrs: Any,
    msg: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    if (place := find_place()) is None:
        return send(from_addr, to_addrs, msg, *rest, **options)
    to_addrs = list(to_addrs) if isinstance(to_addrs, Iterator) else to_addrs
    recipients = [to_addrs] if isinstance(to_addrs, str) else list(to_addrs)
    mail = _Mail(place, smtp, "DATA", recipients, msg)
    try:
        vars(smtp).update({_MAIL: mail, _RECIPIENTS: []})
        if defining_package(send) != "smtplib":  # it may never call `data`
            run_blocking(mail.mark_at_once(hides_resends=True, blocking=True))
        refused = send(from_addr, to_addrs, msg, *rest, **options)
    except BaseException as error:
        if mail.is_open:
            _note_unsent(mail, error, has_envelope=vars(smtp)[_RECIPIENTS] == recipients)
        raise
    finally:
        vars(smtp).pop(_MAIL, None)
    if mail.is_open:  # a subclass has sent the message in its own way
        mail.answered(250, ())
    if isinstance(refused, dict) and any(code < 500 for code, _ in refused.values()):
        # The others have their mail, and these are to get theirs later.
        _note_failure(smtp, "DATA", sys.modules["smtplib"].SMTPRecipientsRefused(refused))
    return refused


def _note_unsent(mail: _Mail, error: Any, *, has_envelope: bool) -> None:
    """`sendmail` has failed, and has not called our wrapper of `data`."""
    library = sys.modules["smtplib"]
    if isinstance(error, library.SMTPRecipientsRefused):
        is_final = all(code >= 500 for code, _ in error.recipients.values())
    elif isinstance(error, library.SMTPSenderRefused):
        is_final = error.smtp_code >= 500
    else:
        is_final = False
        if has_envelope and isinstance(error, OSError):  # a subclass has its own `data`
            mail.answered(354, ())
    # After a final refusal, only another mail can do the work.
    (mail.failed_for_any_mail if is_final else mail.failed)(error)


def _name_sender(name: Method, smtp: object, /, *arguments: Any, **options: Any) -> Any:
    vars(smtp).pop(_RECIPIENTS, None)
    if find_place() is not None:
        vars(smtp)[_RECIPIENTS] = []
    return name(*arguments, **options)


def _name_recipient(name: Method, smtp: object, /, recip: str, *rest: Any, **options: Any) -> Any:
    reply = name(recip, *rest, **options)
    vars(smtp).get(_RECIPIENTS, []).append(recip)
    return reply


def _data(send: Method, smtp: Any, /, msg: Any) -> Any:
    if (place := find_place()) is None:
        note_sent_outside("DATA")
        return send(msg)
    library, recipients = sys.modules["smtplib"], vars(smtp).get(_RECIPIENTS, ())
    mail = vars(smtp).pop(_MAIL, None) or _Mail(place, smtp, "DATA", recipients, msg)
    try:
        run_blocking(mail.first_byte(smtp, blocking=True))
        code, text = send(msg)
    except library.SMTPDataError as refusal:  # of the command, so the message has not left
        mail.turned_away(refusal.smtp_code)
        raise
    except BaseException as error:
        mail.failed(error)
        raise
    # An LMTP server replies for each recipient, and smtplib reads only the first reply.
    speaks_for_all = not isinstance(smtp, library.LMTP) or len(recipients) == 1
    if 200 <= code < 300:
        mail.answered(code, ())
    elif 400 <= code < 600 and speaks_for_all:
        mail.turned_away(code)
    else:
        mail.failed(library.SMTPDataError(code, text))
    return code, text


_HANDLERS: dict[str, Method] = {
    "SMTP.connect": _connect,
    "SMTP.ehlo": _prepare,
    "SMTP.ehlo_or_helo_if_needed": _prepare,
    "SMTP.starttls": _prepare,
    "SMTP.login": _prepare,
    "SMTP.sendmail": _send_mail,
    "SMTP.mail": _name_sender,
    "SMTP.rcpt": _name_recipient,
    "SMTP.data": _data,
    "SMTP.quit": _quit,
    "SMTP.__exit__": _quit,
}
LIBRARIES = [Library("smtplib", _HANDLERS)]
