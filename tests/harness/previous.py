"""Earlier releases, from git's history."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PREVIOUS = "b990d3e"


def previous_release(folder, commit=PREVIOUS):
    """The setting that has a replica run it."""
    git = shutil.which("git") and subprocess.run(
        ["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True
    )
    if not git or git.returncode:
        pytest.skip(f"this checkout has no history back to {commit}")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=git.stdout, check=True)
    paths = ":".join(str(folder / part) for part in ("", "bridge", "ledger", "runtime", "mock"))
    found = subprocess.check_output(
        [sys.executable, "-c", "import aw_serve.settings as old; print(old.__file__)"],
        env={"PYTHONPATH": paths},
        cwd="/",
    )
    assert str(folder) in found.decode()
    return {"PYTHONPATH": paths}
