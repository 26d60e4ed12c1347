"""The dashboard's and the alerts' queries, against what a real replica exports."""

import asyncio
import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from aw_bridge import Client
from aw_serve.local_servers import free_port, nats_server

ROOT = Path(__file__).parents[2]
SELECTOR = re.compile(r"(\w+)\{([^}]*)\}")
MATCHER = re.compile(r'(\w+)(?:=~|!~|!=|=)"([^"]*)"')
GROUPING = re.compile(r"\bby \(([^)]*)\)")
PROMQL = {"sum", "max", "rate", "increase", "histogram_quantile", "absent", "vector", "or"}
FROM_PROMETHEUS = {"namespace", "job", "instance"}
AGENT = {
    "system_prompt": "You do sums.",
    "tools": ["add"],
    "llm": {
        "provider": "mock",
        "script": [
            {"tool_calls": [{"name": "add", "args": {"a": 2, "b": 2}}]},
            {"text": "4", "tokens_in": 9},
        ],
    },
    "pricing": {"input_per_mtok": 1, "output_per_mtok": 1},
}


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
        link.request("GET", path)
        return link.getresponse().read().decode()


def wait_until_ready(port):
    for _ in range(600):
        with suppress(ConnectionError):
            if get(port, "/readyz") == "ready\n":
                return
        time.sleep(0.1)
    raise TimeoutError("the replica didn't get ready")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Metric -> label -> its values, from a replica that has run a priced turn with a tool call."""
    packs, port = tmp_path_factory.mktemp("packs"), free_port()
    (packs / "sums.json").write_text(json.dumps(AGENT))
    (packs / "tools.py").write_text((ROOT / "examples/packs/calculator/tools.py").read_text())

    async def call(url):
        async with Client(url, timeout=30) as client:
            assert (await client.call("sums", "2 + 2")).ok

    with nats_server(tmp_path_factory.mktemp("nats")) as nats:
        (tenants := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text("default: {}")
        env = {
            "AW_SERVE_TENANTS": tenants,
            "GREENTIC_EVENTS_NATS_URL": nats.url,
            "AW_SERVE_PACKS": packs,
            "AW_SERVE_HTTP": f"127.0.0.1:{port}",
        }
        with subprocess.Popen([sys.executable, "-m", "aw_serve"], env=env) as replica:
            try:
                wait_until_ready(port)
                asyncio.run(call(nats.url))
                text = get(port, "/metrics")
            finally:
                replica.kill()

    found = {"up": {}}
    if sys.platform != "linux":  # prometheus-client reads these from /proc.
        found |= {"process_cpu_seconds_total": {}, "process_resident_memory_bytes": {}}
    for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
        labels = found.setdefault(sample.name, {})
        for label, value in sample.labels.items():
            labels.setdefault(label, set()).add(value)
    return found


@pytest.fixture(scope="module")
def dashboard(everything):
    (text,) = (
        item["data"]["aw-serve.json"] for item in everything["ConfigMap"] if "aw-serve.json" in item["data"]
    )
    return json.loads(text)


def faults(exported, query, shown=()):
    """Whatever `query` names that isn't there. `shown` are the labels that its legend or message uses."""
    found, selectors = [], SELECTOR.findall(query)
    groups = [set(group.split(", ")) for group in GROUPING.findall(query)]
    for metric, matchers in selectors:
        if metric not in exported:
            found.append(metric)
            continue
        matched = dict(MATCHER.findall(matchers))
        found += set(matched).union(shown, *groups) - set(exported[metric]) - FROM_PROMETHEUS
        for label in matched.keys() & exported[metric].keys():
            unseen = set(matched[label].split("|")) - exported[metric][label]
            found += [value for value in unseen if not (label == "outcome" and is_error_code(value))]
    found += [label for label in shown if not all(label in group for group in groups)]
    rest = re.sub(r"\[[^]]*\]", "", GROUPING.sub("", SELECTOR.sub("", query)))
    return found + sorted(set(re.findall(r"[A-Za-z_]\w*", rest)) - PROMQL)


def is_error_code(value):
    """Most outcomes have no series until they happen."""
    sources = [*(ROOT / "aw_serve" / "dispatch").rglob("*.py"), ROOT / "runtime/aw_runtime/core/result.py"]
    return any(f'"{value}"' in path.read_text() for path in sources)


def test_dashboard_queries(exported, dashboard):
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    for target in targets:
        shown = re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        assert faults(exported, target["expr"], shown) == [], target["expr"]

    def family(metric):
        return re.sub(r"_(total|bucket|count|sum|created)$", "", metric)

    used = {family(metric) for target in targets for metric, _ in SELECTOR.findall(target["expr"])}
    assert {family(metric) for metric in exported if metric.startswith("aw_")} - used == set(), (
        "no panel shows these"
    )


def test_dashboard_variables(exported, dashboard):
    variables = dashboard["templating"]["list"]
    used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(dashboard)))
    assert used == {variable["name"] for variable in variables}
    for variable in (variable for variable in variables if variable["type"] == "query"):
        metric, matchers, label = re.fullmatch(
            r"label_values\((\w+)(\{.*\})?, (\w+)\)", variable["query"]
        ).groups("{}")
        assert faults(exported, metric + matchers, [label]) == []


def test_alert_queries(exported, chart):
    kinds = chart.render({"serviceMonitor": {"enabled": True}, "alerts": {"enabled": True}})
    ours = {"namespace": "agents", "job": kinds["Service"][0]["metadata"]["name"]}
    rules = kinds["PrometheusRule"][0]["spec"]["groups"][0]["rules"]
    assert rules
    for rule in rules:
        shown = re.findall(r"\$labels\.(\w+)", json.dumps(rule["annotations"]))
        assert faults(exported, rule["expr"], shown) == [], rule["alert"]
        for _, matchers in SELECTOR.findall(rule["expr"]):
            assert ours.items() <= dict(MATCHER.findall(matchers)).items(), rule["alert"]


def test_the_check_finds_faults(exported):
    for query, shown, fault in [
        ("rate(aw_dispatches{}[5m])", [], "aw_dispatches"),
        ("rate(aw_unknown_total[5m])", [], "aw_unknown_total"),
        ('aw_dispatches_total{tenant="acme"}', [], "tenant"),
        ('aw_dispatches_total{outcome=~"ok|exploded"}', [], "exploded"),
        ('aw_parks_total{reason="crash"}', [], "crash"),
        ("sum by (tool) (aw_tokens_total{})", [], "tool"),
        ("sum by (agent) (aw_tokens_total{})", ["direction"], "direction"),
    ]:
        assert faults(exported, query, shown) == [fault]
