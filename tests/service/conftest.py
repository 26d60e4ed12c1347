import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PREVIOUS = "b990d3e"


@pytest.fixture(scope="session")
def previous(tmp_path_factory):
    """The setting that has a replica run the previous release."""
    git = shutil.which("git") and subprocess.run(
        ["git", "archive", PREVIOUS], cwd=Path(__file__).parents[2], capture_output=True
    )
    if not git or git.returncode:
        pytest.skip(f"this checkout has no history back to {PREVIOUS}, the previous release")
    folder = tmp_path_factory.mktemp("previous")
    subprocess.run(["tar", "-x", "-C", folder], input=git.stdout, check=True)
    paths = ":".join(str(folder / part) for part in ("", "bridge", "ledger", "runtime", "mock"))
    found = subprocess.check_output(
        [sys.executable, "-c", "import aw_serve.invoker as old; print(old.__file__)"],
        env={"PYTHONPATH": paths},
        cwd="/",
    )
    assert str(folder) in found.decode()
    return {"PYTHONPATH": paths}
