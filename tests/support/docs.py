"""Runs one page's Python blocks in order, with the names that the page leaves to its reader."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType, SimpleNamespace

from tests.support import find_chromium
from tests.support.browsers import FLAGS, Site
from tests.support.fault_server import FaultServer

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Gateway:
    def __init__(self):
        self.charges = self.refusals = 0

    def connect(self):
        if self.refusals:
            self.refusals -= 1
            raise ConnectionRefusedError
        return self

    def charge(self, order):
        self.charges += 1
        return f"receipt-{order.id}"

    def refund(self, order):
        self.charges -= 1


def run_page(page):
    text, module = page.read_text(encoding="utf-8"), ModuleType("page")
    sys.modules["page"], names = module, vars(module)
    with ExitStack() as stack:
        names["gateway"], names["order"] = Gateway(), SimpleNamespace(id=17)
        names["URL"] = stack.enter_context(FaultServer()).url
        names["SITE"] = stack.enter_context(Site()).url
        names["LAUNCH_OPTIONS"] = {"executable_path": find_chromium(), "args": FLAGS}
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # keeps the page's line numbers
            exec(compile(padding + block[1], page, "exec"), names)
        for name in [name for name in names if name.startswith("test_")]:
            names[name]()
    if page.name == "README.md":  # it only defines its function
        names["gateway"].refusals = 1
        names["charge"](names["order"])
        assert (names["gateway"].refusals, names["gateway"].charges) == (0, 1)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
