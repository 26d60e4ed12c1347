import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest


def bench(measures, *options):
    only = [f"--only={name}" for name in measures.split()]
    command = [sys.executable, "-m", "bench", *only, "--scale", "0.01", *options]
    return subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)


def test_the_benchmark_runs_and_writes_its_figures(tmp_path):
    printed = bench("start", "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures and all(name in printed for name in figures)


@pytest.mark.long
def test_the_realistic_turn_runs_in_each_client_and_is_charted(tmp_path):
    printed = bench("realistic", "--chart", tmp_path / "chart.svg")
    assert (printed.count("CPU, realistic: "), printed.count("Against ")) == (7, 3)
    assert "aw-serve" in [element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()]


@pytest.mark.long
def test_queues_of_two_depths_are_compared():
    assert "... 597 against 327 " in bench("queue_depth")


@pytest.mark.long
def test_the_measures_of_knowledge_the_console_sharing_and_waiting_run():
    lines = bench("knowledge console desk notifications evals streams backlog_size waiting").splitlines()
    assert [line.split()[-1] for line in lines[-2:]] == ["100", "0.00"]
