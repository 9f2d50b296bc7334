import sys

from tests.support import ROOT, python

SAMPLES = ROOT / "tests" / "typing"


def test_mypy_accepts_use_and_rejects_misuse(tmp_path):
    result = python("-m", "mypy", "--strict", "--cache-dir", tmp_path, *SAMPLES.glob("*.py"))
    assert result.returncode == 0, result.stdout


def test_pyright_accepts_use_and_rejects_misuse():
    result = python("-m", "pyright", "--pythonpath", sys.executable, "--project", SAMPLES)
    assert result.returncode == 0, result.stdout + result.stderr
