import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.docs import BLOCK


@pytest.mark.large
def test_the_tutorial_runs_as_pasted_and_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    (tmp_path / "shop.py").write_text("\n".join(BLOCK.findall(page)))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", page, re.MULTILINE)
    environment = os.environ | path | {"no_proxy": "127.0.0.1"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    printed = [(line, subprocess.run(["sh", "-c", line], **options).stdout) for line, _ in steps]
    assert printed == steps
    assert len(steps) == 11
