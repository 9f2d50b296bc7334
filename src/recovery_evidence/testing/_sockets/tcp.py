"""What `check_tcp` adds to the engine: a relay that knows no protocol, and counts turns.

A turn is all that the client sends on a connection before the server next speaks.
"""

import hashlib
import socket
import threading
import time
from contextlib import suppress

import attrs
from typing_extensions import override

from ..._util import bounds
from .case import Case
from .engine import Protocol
from .faults import Action, Fault, Script, Timing
from .listener import Link, Silence, readable, receive
from .reach import Reach
from .text import counted

_FAULTS = (
    Fault("cut before the server gets it", Timing.BEFORE, Action.RESET),
    Fault("cut after the server has answered", Timing.AFTER, Action.RESET),
    Fault("silence after the server has answered", Timing.AFTER, Action.SILENCE),
    Fault("kill before the server gets it", Timing.BEFORE, Action.KILL),
    Fault("kill after the server has answered", Timing.AFTER, Action.KILL),
)
_DESCRIPTIONS = {
    Action.RESET: "the connection was cut",
    Action.SILENCE: "the answer never reached the client",
    Action.KILL: "the worker was killed",
}

# A peer may send one message in several pieces, as a TLS client does at the end of its handshake.
# Waiting this long for the next piece makes the turns fall alike in every run.
_PAUSE_SECONDS = 0.005
# A gRPC server acknowledges a request before it acts, and drops the work if the connection ends.
# So the server counts as having answered only once it has then been quiet for this long.
_ANSWER_PAUSE_SECONDS = 0.05


@attrs.frozen
class TcpService:
    """What `run` gets."""

    address: tuple[str, int]
    name: str


@attrs.define
class _Turn:
    number: int
    line: int  # its place in the history
    fault: Fault | None
    size_bytes: int = 0
    is_answered: bool = False


class TcpCase(Case):
    def __init__(self, script: Script | None, server: tuple[str, int]) -> None:
        super().__init__(script)
        self.turns: list[_Turn] = []
        self.lock = threading.Lock()
        self._server = server
        self._first_turn_with: dict[bytes, int] = {}

    @override
    def converse(self, link: Link) -> None:
        try:
            upstream = socket.create_connection(self._server, bounds.MAX_PROVIDER_SECONDS)
        except OSError as error:
            error.add_note(
                "check_tcp could not connect to the server at {}:{}".format(*self._server)
            )
            raise
        with upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _Relay(self, link, upstream).run()

    def begin_turn(self, link: Link, data: bytes) -> _Turn:
        """The history gives a turn's size alone, since its bytes may hold a password."""
        with self.lock:
            self.count_request("turns")
            number, fault = self.requests, None
            if self.script is not None and self.script.target == _label(number):
                self.has_fired, fault = True, self.script.fault
            story = f"the client sent {counted(len(data), 'byte')} on connection {link.number}"
            first = self._first_turn_with.setdefault(hashlib.sha256(data).digest(), number)
            if first != number:
                story += f", the same as in {_label(first)}"
            turn = _Turn(number, len(self.history), fault)
            self.history.append(f"{_label(number)}: {story}")
            self.turns.append(turn)
        return turn

    def add_to_story(self, turn: _Turn, text: str) -> None:
        self.history[turn.line] += text


class _Relay:
    """Carries one connection both ways, until either side closes it or a fault strikes."""

    def __init__(self, case: TcpCase, link: Link, upstream: socket.socket) -> None:
        self._case = case
        self._link = link
        self._upstream = upstream
        self._turn: _Turn | None = None  # the one that awaits its answer

    def run(self) -> None:
        client, goes_on = self._link.socket, True
        while goes_on and not self._case.is_halted:
            ready = readable(client, self._upstream, self._link.call_over)
            if client in ready:
                goes_on = self._from_client()
            else:
                goes_on = self._upstream in ready and self._from_server(self._read(self._upstream))
        self._let_server_finish()

    def _read(self, source: socket.socket) -> bytes:
        """The pieces that come close together. A peer that never pauses is passed on in parts."""
        if source is self._upstream and self._turn is not None and self._turn.fault is not None:
            pause = _ANSWER_PAUSE_SECONDS
        else:  # once the fault is past, nothing depends on how the turns fall
            pause = 0 if self._case.has_fired else _PAUSE_SECONDS
        deadline = time.monotonic() + bounds.MAX_SILENCE_SECONDS
        data = bytearray(piece := receive(source))
        while piece and len(data) <= bounds.MAX_BODY_BYTES and time.monotonic() < deadline:
            data += (piece := receive(source) if readable(source, seconds=pause) else b"")
        return bytes(data)

    def _from_client(self) -> bool:
        self._link.owes_answer = True
        if not (data := self._read(self._link.socket)):
            # A client may close its sending half alone, and still wait for the answer.
            if answer := self._let_server_finish():
                self._from_server(answer)
            return False
        turn = self._turn = self._turn or self._case.begin_turn(self._link, data)
        turn.size_bytes += len(data)
        if turn.size_bytes > bounds.MAX_BODY_BYTES:
            self._case.halt(f"run sent more than {bounds.MAX_BODY_BYTES} bytes in one turn.")
            return False
        if turn.fault is not None and turn.fault.timing is Timing.BEFORE:
            what = _DESCRIPTIONS[turn.fault.action]
            self._case.add_to_story(turn, f"; {what}, and the server never got them")
            self._cut(turn.fault)
            return False
        self._send_to_server(data)
        return True

    def _send_to_server(self, data: bytes) -> None:
        try:
            with suppress(ConnectionError):  # the next read shows that the server has left
                self._upstream.sendall(data)
        except TimeoutError:
            self._case.halt(
                f"your server did not read a whole turn within {bounds.MAX_PROVIDER_SECONDS:g} "
                "seconds. The relay takes no answer until then, so send less at a time."
            )

    def _from_server(self, data: bytes) -> bool:
        turn, self._turn = self._turn, None
        if turn is not None and data:
            turn.is_answered = True
            self._case.add_to_story(turn, "; the server answered")
            if (fault := turn.fault) is not None:
                self._case.add_to_story(turn, f", but then {_DESCRIPTIONS[fault.action]}")
                if fault.action is not Action.SILENCE:
                    self._cut(fault)
                    return False
                if not self._client_outwaits_silence():
                    return False
        self._link.send(data)
        self._link.owes_answer = False
        return bool(data)

    def _client_outwaits_silence(self) -> bool:
        """Whatever else the client sends still reaches the server, as one more turn."""
        turns: list[_Turn] = []

        def pass_on(data: bytes) -> None:
            if not turns:
                turns.append(self._case.begin_turn(self._link, data))
                self._case.add_to_story(turns[0], "; the server got them during the silence")
            self._send_to_server(data)

        if (silence := self._link.stay_silent(pass_on)) is not Silence.HUNG_UP:
            self._case.note_outwaited(silence)
        return silence is not Silence.HUNG_UP

    def _cut(self, fault: Fault) -> None:
        self._let_server_finish()  # so that the retry does not race the first try
        self._case.cut(self._link, fault.action)

    def _let_server_finish(self) -> bytes:
        """Close our half, and wait for the server to close its own. Gives what it still sent.

        It has then dealt with all that it got, so `commits` can count it.
        """
        rest = bytearray()
        with suppress(OSError):
            self._upstream.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + bounds.MAX_SILENCE_SECONDS
        while (left := deadline - time.monotonic()) > 0 and len(rest) <= bounds.MAX_BODY_BYTES:
            if not (readable(self._upstream, seconds=left) and (piece := receive(self._upstream))):
                break
            rest += piece
        return bytes(rest)


class TcpProtocol(Protocol[TcpCase]):
    check = "check_tcp"
    why_nothing_commits = "It has to connect to service.address, and commits= has to count that."
    why_run_raises = "It has to open a new connection to service.address in each call."

    def __init__(self, server: tuple[str, int]) -> None:
        self._server = server
        self.reach = Reach(server=server)

    @override
    def service(self, address: tuple[str, int], name: str) -> TcpService:
        return TcpService(address, name)

    @override
    def new_case(self, script: Script | None) -> TcpCase:
        return TcpCase(script, self._server)

    @override
    def learn(self, first: TcpCase, second: TcpCase) -> list[Script]:
        fewer, more = sorted((first.turns, second.turns), key=len)
        answered = {turn.number for turn in fewer + more if turn.is_answered}
        return [
            Script(_label(turn.number), fault, is_optional=turn.number > len(fewer))
            for turn in more
            for fault in _FAULTS
            if turn.number in answered or fault.timing is Timing.BEFORE
        ]


def _label(number: int) -> str:
    return f"turn {number}"
