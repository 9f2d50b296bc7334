"""A real aiosmtpd server that misbehaves on a script, and lists what it delivers."""

import asyncio
import collections

from aiosmtpd.smtp import SMTP

from tests.support.fault_server import Listener


class MailServer(Listener):
    """Each fault strikes once, in order, when a session reaches its step."""

    def __init__(self, *faults):
        super().__init__()
        self.faults = collections.deque(faults)
        self.address = self.socket.getsockname()
        self.delivered = []
        if not self.take("refused"):
            self.open()

    def take(self, fault):
        return bool(self.faults) and self.faults[0] == fault and self.faults.popleft()

    def serve(self, connection):
        async def converse():
            session = _Session(self, hostname="localhost")
            await asyncio.get_running_loop().connect_accepted_socket(lambda: session, connection)
            await session.ended.wait()

        asyncio.run(converse())

    async def handle_RCPT(self, session, _, envelope, address, options):
        if self.take(f"defer {address}"):
            return "450 Try later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, session, _, envelope):
        if self.take("451 to the message"):
            return "451 Try later"
        self.delivered += envelope.rcpt_tos
        if self.take("deliver, hang up"):
            session.transport.abort()
        return "250 OK"


class _Session(SMTP):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.ended = asyncio.Event()

    async def smtp_DATA(self, argument):
        if self.event_handler.take("451 to DATA"):
            await self.push("451 Try later")
        else:
            await super().smtp_DATA(argument)

    def connection_lost(self, error):
        super().connection_lost(error)
        self.ended.set()
