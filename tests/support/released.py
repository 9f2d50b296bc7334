"""Earlier releases, taken from the repository's history and run in processes of their own."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support import ROOT

COMMITS = {"0.2.0": "a175d30", "0.3.0": "9912e0e"}


def environment_of(release, folder):
    """Extract its source into the folder, and give the variables under which Python imports it."""
    commit = COMMITS[release]
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        reason = f"this checkout has no commit {commit}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / release, filter="data")
    return os.environ | {"PYTHONPATH": str(folder / release / "src")}
