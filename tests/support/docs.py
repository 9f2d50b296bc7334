"""Runs one page's Python blocks in order, with the names that the page leaves to its reader.

A name that several pages use has a line in `SUPPLIES`, and in `REQUIRES` if it takes a program.
The names of one page alone are in the `SUPPLIES` of `supplies/<page>.py`.
"""

import re
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

from tests.support import ROOT, find_chromium
from tests.support.browsers import FLAGS, Site
from tests.support.django_app import booking_model
from tests.support.fault_server import FaultServer
from tests.support.mail_server import MailServer
from tests.support.postgres import PostgresServer, require_postgres
from tests.support.providers import Provider
from tests.support.redis_server import RedisServer, require_redis_server
from tests.support.sdks import KEY, offline

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def start_provider(start):
    start(offline())
    return start(Provider()).url


# A name is made only for a page whose code has it. `start` keeps a server up until the page's end.
SUPPLIES = {
    "provider": lambda start: SimpleNamespace(lookup=lambda order: None, void=lambda _: True),
    "URL": lambda start: start(FaultServer()).url,
    "SITE": lambda start: start(Site()).url,
    "LAUNCH_OPTIONS": lambda start: {"executable_path": find_chromium(), "args": FLAGS},
    "SMTP_ADDRESS": lambda start: start(MailServer()).address,
    "REDIS_ADDRESS": lambda start: start(RedisServer()).address,
    "DATABASE_URL": lambda start: start(PostgresServer()).url,
    "API": start_provider,
    "KEY": lambda start: KEY,
    "MODEL": lambda start: "a-model",
    "Booking": lambda start: booking_model(),
}

# Each gets pytest's `request`, and skips the page's test if its program or library is missing.
REQUIRES = {
    "LAUNCH_OPTIONS": lambda request: request.getfixturevalue("chromium"),
    "DATABASE_URL": lambda request: require_postgres(),
    "REDIS_ADDRESS": lambda request: require_redis_server(),
    **{
        library: lambda request, library=library: pytest.importorskip(library)
        for library in ("arq", "celery", "rq", "temporalio")
    },
}


def used_by(text, table):
    """The entries of the table whose names are in the page's code."""
    words = set(re.findall(r"\w+", "\n".join(BLOCK.findall(text))))
    return {name: entry for name, entry in table.items() if name in words}


def compile_blocks(page, containing=""):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        if containing in block[1]:
            padding = "\n" * text.count("\n", 0, block.start(1))  # keeps the page's line numbers
            yield compile(padding + block[1], page, "exec")


def run_block(page_name, containing, names):
    """For a test that runs the one block with this text against faults, with names of its own."""
    [code] = compile_blocks(ROOT / "docs" / page_name, containing)
    exec(code, names)


def supplies_for(page):
    own = f"tests.support.supplies.{page.stem.replace('-', '_')}"
    return SUPPLIES | (import_module(own).SUPPLIES if find_spec(own) else {})


def run_page(page):
    module = sys.modules["page"] = ModuleType("page")
    names = vars(module)
    with ExitStack() as stack:
        for name, supply in used_by(page.read_text(encoding="utf-8"), supplies_for(page)).items():
            names[name] = supply(stack.enter_context)
        for code in compile_blocks(page):
            exec(code, names)
        for name in [name for name in names if name.startswith("test_")]:
            names[name]()


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
