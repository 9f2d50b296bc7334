"""One module for each outside system, and the names that all HTTP clients share.

Every attempt sees the HTTP requests and the mails that it sends, whoever made the client.
`watched_clients` is your promise that it has no other effect, and `http_rules` holds your promises
about single requests. A library's `watch` holds such promises for one client.
"""

from .._util.public import publish
from ..recording._internal import Request, Response
from ._http import HttpWatcher, http_rules, watched_clients

__all__ = ["HttpWatcher", "Request", "Response", "http_rules", "watched_clients"]

publish(globals())
Request.__module__ = Response.__module__ = __name__
