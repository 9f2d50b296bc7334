"""The README shows its examples' code, and what they really print."""

import ast
import re

import pytest

from tests.support import ROOT, python
from tests.support.docs import BLOCK

README = (ROOT / "README.md").read_text(encoding="utf-8")
LOOP, ONCE = BLOCK.findall(README)
CHARGES, REPORT = re.findall(r"```text\n(.*?)```", README, re.DOTALL)


def statements(code):
    return {ast.unparse(each) for each in ast.parse(code).body}


def test_the_loop_gives_both_verdicts():
    printed = python("-c", LOOP, check=True).stdout
    assert printed == "1 SAFE_TO_RETRY\n2 QUARANTINE_REQUIRED\n"
    assert python("docs/examples/two_verdicts.py", check=True).stdout == printed


def test_once_runs_again_after_a_refusal_and_commits_once_when_the_client_resends():
    example = ROOT / "docs" / "examples" / "charge_once.py"
    assert statements(ONCE) <= statements(example.read_text(encoding="utf-8"))
    assert python(example, check=True).stdout == CHARGES


@pytest.mark.large
def test_the_check_finds_the_double_charge():
    assert REPORT in python("docs/examples/find_double_charge.py", check=True).stdout
