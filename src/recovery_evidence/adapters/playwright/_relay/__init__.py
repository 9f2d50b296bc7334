"""The relay: a proxy on loopback, through which one attempt's browser context reaches the network.

`listener.py` accepts the browser's connections, and `connection.py` speaks HTTP on each of them.
`forwarder.py` opens an exchange for each request (`page_exchange.py`), so that the attempt marks or
refuses it like any other. `transfer.py` then sends it with an httpx client from `clients.py`.
"""

from .clients import Clients
from .forwarder import PROBE_URL
from .listener import Relay

__all__ = ["PROBE_URL", "Clients", "Relay"]
