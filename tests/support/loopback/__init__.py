"""No name but loopback resolves, and no other address connects, here or in a child Python.

Sockets that are opened in C, as by libpq, uvloop and Chromium, do not pass this guard.
"""

import os
from importlib import import_module
from pathlib import Path


def stay_on_loopback():
    folder = str(Path(__file__).parent)
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if folder not in paths:  # otherwise this process has had the guard since its start
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, folder])
        import_module(f"{__name__}.sitecustomize")
    # A proxy on loopback would carry requests to anywhere.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
