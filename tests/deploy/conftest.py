import json
import os
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]


class Chart:
    """Runs helm on the chart, with no cluster."""

    folder = ROOT / "helm/aw-serve"
    everything = YAML(typ="safe").load(Path(__file__).with_name("everything.yaml"))

    def __init__(self):
        self._helm = subprocess.check_output([ROOT / "scripts/setup-helm"], text=True).strip()

    def helm(self, values, *words):
        return subprocess.run(
            [self._helm, *words, self.folder, "--namespace", "agents", "--values", "-"],
            input=json.dumps(values, ensure_ascii=False),
            env=os.environ | {"KUBECONFIG": os.devnull},
            capture_output=True,
            encoding="utf-8",
        )

    def render(self, values, release="chat"):
        """Kind -> the objects of that kind. The console's are under such names as `console Service`."""
        done = self.helm(values, "template", release)
        assert done.returncode == 0, done.stderr
        kinds = {}
        for item in filter(None, YAML(typ="safe").load_all(done.stdout)):
            of_console = item["metadata"]["labels"].get("app.kubernetes.io/component") == "console"
            kinds.setdefault("console " * of_console + item["kind"], []).append(item)
        return kinds


@pytest.fixture(scope="session")
def chart():
    return Chart()


@pytest.fixture(scope="session")
def default(chart):
    return chart.render({})


@pytest.fixture(scope="session")
def everything(chart):
    return chart.render(chart.everything)


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AW_SERVE_", "GREENTIC_")):
            monkeypatch.delenv(name)
