import os
import re
import socket
import threading
from http.client import HTTPConnection

import pytest

from tests.support import ROOT, python
from tests.support.docs import BLOCK, REQUIRES, run_block, used_by

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
# Each page starts a Python of its own, so only the first pages of a reader are in the quick run.
# The README and the tutorial have tests of their own.
QUICK = ("rule.md", "once.md", "http.md")
WITH_CODE = [
    pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.large)
    for page in sorted(PAGES)
    if BLOCK.search(PAGES[page]) and page.parent != ROOT and page.name != "tutorial.md"
]


@pytest.mark.parametrize("page", WITH_CODE)
def test_python_blocks_run(page, tmp_path, request):
    for require in used_by(PAGES[page], REQUIRES).values():
        require(request)
    paths = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    settings = {"PYTHONPATH": paths, "no_proxy": "127.0.0.1", "JOURNAL": "journal.db"}
    arguments = ("-m", "tests.support.docs", page)
    if page.name == "your-app.md":  # it has a fixture, so pytest has to run it
        (tmp_path / "test_page.py").write_text("\n".join(BLOCK.findall(PAGES[page])))
        arguments = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
    result = python(*arguments, cwd=tmp_path, env=os.environ | settings)
    assert result.returncode == 0, result.stdout + result.stderr


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_link_in_the_pages_leads_to_a_file_and_heading():
    for page, text in PAGES.items():
        for link in re.findall(r"\]\(([^)]+)\)", BLOCK.sub("", text)):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), (page, link)
            if anchor:
                assert anchor in anchors_of(PAGES[target]), (page, link)


def test_the_rules_loop_retries_a_refused_connection_and_never_a_sent_request():
    names, connects, requests = {}, [], []
    run_block("guide/rule.md", "RENDERER_CRASH", names)
    run_block("guide/rule.md", "def post(", names)

    def hang_up_on_the_first_request():
        with listener.accept()[0] as connection:
            requests.append(connection.recv(1024))

    class ListensFromTheSecondTry(HTTPConnection):
        def connect(self):
            connects.append(self)
            if len(connects) == 2:
                listener.listen()
                threading.Thread(target=hang_up_on_the_first_request, daemon=True).start()
            super().connect()

    names["HTTPConnection"] = ListensFromTheSecondTry
    with socket.socket() as listener, pytest.raises(ConnectionError):
        listener.bind(("127.0.0.1", 0))
        names["post"](f"http://127.0.0.1:{listener.getsockname()[1]}/pay", b"order=17")
    assert (len(connects), len(requests)) == (2, 1)


def test_the_naive_loop_charges_twice_and_the_evidence_loop_once():
    result = python("docs/examples/double_charge.py", check=True)
    naive, careful = result.stdout.split("Evidence loop")
    assert naive.endswith("counted by the server: 2\n")
    assert careful.endswith("counted by the server: 1\n")
    assert "try 1: ConnectionRefusedError, safe_to_retry" in careful
    assert "quarantine_required\n    effect_may_have_committed" in careful


def test_the_crash_harness_finds_nothing_committed_where_it_was_safe():
    lines = python("docs/examples/crash_harness.py", check=True).stdout.splitlines()
    safe, held = "safe_to_retry", "quarantine_required"
    assert [(line.split()[2], line.split()[-1]) for line in lines] == [
        *[(safe, "0")] * 3,
        (held, "0"),
        *[(held, "1")] * 2,
    ]
