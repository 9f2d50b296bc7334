"""The provider that the manual's recipes for `once` call. It notices no duplicate."""

import collections
import json
from types import SimpleNamespace
from urllib.parse import parse_qsl

from tests.support.fault_server import Listener, answer, read_head


class RecipeProvider:
    """A function of a request, as `check_http` takes one."""

    def __init__(self):
        self.rows = collections.defaultdict(list)
        self.delivered = []  # the records of batches

    def __call__(self, request):
        rows = self.rows[request.path]
        if request.method == "GET":
            wanted = dict(parse_qsl(request.query)).items()
            return [row for row in rows if wanted <= row.items()]
        fields = json.loads(request.body)
        if fields.get("card") == "expired":
            return 402, {}
        if fields.get("address") == "the moon":
            return 422, {}
        if request.path == "/messages":  # it has room for two records at a time
            self.delivered += fields["records"][:2]
            return {"failed": fields["records"][2:]}
        rows.append(fields | {"id": f"{request.path[1:]}-{len(rows)}"})
        return rows[-1]


class RecipeServer(Listener):
    """The same provider's writes on a socket, for a page that runs as it is written."""

    def __init__(self):
        super().__init__()
        self.provider = RecipeProvider()
        self.open()

    def serve(self, connection):
        with connection.makefile("rb") as stream:
            method, path, headers = read_head(stream)
            body = stream.read(int(headers["content-length"]))
        reply = self.provider(SimpleNamespace(method=method, path=path, body=body))
        status, value = reply if isinstance(reply, tuple) else (200, reply)
        answer(connection, status, "Connection: close", body=json.dumps(value).encode())


SUPPLIES = {"URL": lambda start: start(RecipeServer()).url}
