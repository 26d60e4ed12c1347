import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest


def test_the_benchmark_runs_and_writes_its_figures_and_chart(tmp_path):
    files = ["--json", tmp_path / "figures.json", "--chart", tmp_path / "chart.svg"]
    command = [sys.executable, "-m", "bench", "--only", "turns", "--scale", "0.01", *files]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    assert all(name in printed for name in json.loads((tmp_path / "figures.json").read_text()))
    assert "plain worker" in [element.text for element in ElementTree.parse(tmp_path / "chart.svg").iter()]


@pytest.mark.long
def test_the_realistic_turn_runs_in_each_client():
    command = [sys.executable, "-m", "bench", "--only", "realistic", "--scale", "0.01"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    assert (printed.count("CPU, realistic: "), printed.count("Against ")) == (7, 3)


@pytest.mark.long
def test_queues_of_two_depths_are_compared():
    command = [sys.executable, "-m", "bench", "--only", "queue_depth", "--only", "bursts", "--scale", "0.01"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    assert "... 597 against 327 " in printed
    assert printed.count("CPU, burst of 300, ") == 2


@pytest.mark.long
def test_the_measures_of_knowledge_the_console_sharing_and_waiting_run():
    parts = [
        word for name in ("knowledge", "console", "backlog_size", "waiting") for word in ("--only", name)
    ]
    command = [sys.executable, "-m", "bench", *parts, "--scale", "0.01"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True).splitlines()
    assert [line.split()[-1] for line in lines[-2:]] == ["100", "0.00"]
