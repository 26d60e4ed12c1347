"""What the chart renders, and what it refuses."""

import json
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from aw_ledger.backlog import Terms
from aw_serve.packs.folder import read_packs
from aw_serve.settings import Settings, variable_of
from aw_serve.tenants.tenants import Tenants

ROOT = Path(__file__).parents[2]
REDIS = {"redis": {"url": "redis://redis:6379/0"}}
KEDA = {"enabled": True, "monitoringEndpoint": "nats:8222"}


def template(kinds, kind="Deployment"):
    (item,) = kinds[kind]
    return item["spec"]["template"]


def container(kinds, kind="Deployment"):
    (only,) = template(kinds, kind)["spec"]["containers"]
    return only


def variables(kinds, kind="Deployment"):
    """Name -> its value, or the Secret key that it refers to."""
    listed = container(kinds, kind)["env"]
    found = {v["name"]: v["value"] if "value" in v else v["valueFrom"]["secretKeyRef"] for v in listed}
    assert len(found) == len(listed), "a variable is set twice"
    return found


def mounted(kinds, kind="Deployment"):
    """Path -> the text of a rendered ConfigMap's file, or the Secret key that is mounted there."""
    maps = {item["metadata"]["name"]: item["data"] for item in kinds.get("ConfigMap", [])}
    volumes = {volume["name"]: volume for volume in template(kinds, kind)["spec"]["volumes"]}
    files = {}
    for mount in container(kinds, kind)["volumeMounts"]:
        folder, volume = mount["mountPath"], volumes[mount["name"]]
        paths = {item["key"]: item["path"] for item in volume.get("configMap", {}).get("items", [])}
        for name, text in maps.get(volume.get("configMap", {}).get("name"), {}).items():
            assert "/" not in name
            files[f"{folder}/{paths[name] if paths else name}"] = text
        for secret in (source["secret"] for source in volume.get("projected", {}).get("sources", [])):
            for item in secret["items"]:
                files[f"{folder}/{item['path']}"] = {"name": secret["name"], "key": item["key"]}
    return files


def selects(selector, labels):
    return bool(selector) and selector.items() <= labels.items()


@pytest.mark.parametrize("full", [False, True])
def test_lint(chart, full):
    done = chart.helm(chart.everything if full else {}, "lint", "--strict")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_image_tag_is_the_package_version(default):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert container(default)["image"] == f"aw-serve:{version}"


def test_optional_parts_are_off_by_default(default, everything):
    assert set(default) == {"Deployment", "Service", "PodDisruptionBudget"}
    assert set(everything) - set(default) == {
        *("ConfigMap", "Job", "NetworkPolicy", "PrometheusRule", "ScaledObject", "ServiceMonitor"),
        *("console Deployment", "console Service", "console NetworkPolicy"),
    }


def test_defaults_differ_from_the_services_only_where_meant(default, monkeypatch):
    plain = Settings().model_dump()
    for name, value in variables(default).items():
        monkeypatch.setenv(name, value)
    changed = {name: value for name, value in Settings().model_dump().items() if value != plain[name]}
    assert changed.pop("nats_url").get_secret_value() == "nats://nats:4222"
    assert changed == {"warm_packs": ("*",), "require_warm": True, "http": "0.0.0.0:9464"}


def test_every_value_reaches_a_real_setting(everything, monkeypatch):
    found = variables(everything)
    assert set(found) - set(map(variable_of, Settings.model_fields)) == {"OPENAI_API_KEY"}
    for name, value in found.items():
        if isinstance(value, str) and not value.startswith("/"):
            monkeypatch.setenv(name, value)
    expected = {
        "subjects": ("batch.agentic", "batch"),
        "stream": "batch",
        "consumer": "batch-workers",
        "stream_replicas": 3,
        "results_stream": "batch-results",
        "audit_stream": "batch-audit",
        "nats_user": "worker",
        "redis_sentinels": ("sentinel-0:26379", "sentinel-1:26379"),
        "redis_prefix": "batch",
        "concurrency": 100_000,
        "lease_seconds": 7.5,
        "drain_seconds": 40,
        "session_ttl_seconds": 2_592_000,
        "dedup": "key",
    }
    assert Settings().model_dump(include=set(expected)) == expected


def test_secrets_are_references(chart, everything):
    found, files = variables(everything), mounted(everything)
    nats, redis = chart.everything["nats"], chart.everything["redis"]
    assert found["GREENTIC_EVENTS_NATS_URL"] == nats["urlSecret"]
    assert found["AW_SERVE_NATS_PASSWORD"] == nats["passwordSecret"]
    assert found["AW_SERVE_NATS_TOKEN"] == nats["tokenSecret"]
    assert found["GREENTIC_AW_REDIS_URL"] == redis["urlSecret"]
    assert found["OPENAI_API_KEY"] == {"name": "providers", "key": "openai"}
    for field in (field for field in Settings.model_fields if field.endswith("_file")):
        server, part = field.replace("sentinel_p", "sentinelP").split("_")[:2]
        assert files[found[variable_of(field)]] == chart.everything[server][f"{part}Secret"]


@pytest.mark.parametrize("kind", ["Deployment", "console Deployment"])
def test_a_new_redis_password_reaches_running_pods(chart, everything, kind):
    path = variables(everything, kind)["AW_SERVE_REDIS_PASSWORD_FILE"]
    assert mounted(everything, kind)[path] == chart.everything["redis"]["passwordSecret"]
    assert not any("subPath" in mount for mount in container(everything, kind)["volumeMounts"])


@pytest.mark.parametrize("kind", ["Deployment", "Job", "console Deployment"])
def test_pods_are_restricted(everything, kind):
    pod = template(everything, kind)["spec"]
    assert pod["enableServiceLinks"] is False
    assert pod["automountServiceAccountToken"] is False
    assert pod["securityContext"]["runAsNonRoot"] is True
    assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    user = "USER {runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert user in (ROOT / "Dockerfile").read_text().splitlines()
    assert container(everything, kind)["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def test_only_readiness_depends_on_the_servers(default):
    found = container(default)
    paths = [found[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert paths == ["/healthz", "/healthz", "/readyz"]
    assert found["readinessProbe"]["timeoutSeconds"] > 3
    assert variables(default)["AW_SERVE_HTTP"] == f"0.0.0.0:{found['ports'][0]['containerPort']}"


def test_the_grace_period_covers_the_drain_and_the_longest_write(default, everything):
    assert template(default)["spec"]["terminationGracePeriodSeconds"] == 25 + 30 + 20
    assert template(everything)["spec"]["terminationGracePeriodSeconds"] == 40 + 120 + 20


def test_selectors_find_this_releases_replicas_only(chart, everything):
    ours, hook = (template(everything, kind)["metadata"]["labels"] for kind in ("Deployment", "Job"))
    theirs = template(chart.render(chart.everything, release="batch"))["metadata"]["labels"]
    (service,) = everything["Service"]
    for selector in (
        service["spec"]["selector"],
        everything["Deployment"][0]["spec"]["selector"]["matchLabels"],
        everything["PodDisruptionBudget"][0]["spec"]["selector"]["matchLabels"],
    ):
        assert [selects(selector, labels) for labels in (ours, hook, theirs)] == [True, False, False]
    monitor = everything["ServiceMonitor"][0]["spec"]
    assert selects(monitor["selector"]["matchLabels"], service["metadata"]["labels"])
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_inline_packs_arrive_whole_and_load(chart, tmp_path):
    packs = {
        pack.name: {
            str(path.relative_to(pack)): path.read_text()
            for path in (*pack.glob("*.*"), *pack.glob("help/*"))
        }
        for pack in (ROOT / "examples/packs" / name for name in ("calculator", "support"))
    }
    packs["support"]["notes.txt"] = '  indented\n\ttab "quote" \\ {{ braces }} é 🙂\r\n---\n\n'
    kinds = chart.render({"packs": {"inline": packs}})
    folder = variables(kinds)["AW_SERVE_PACKS"]
    files = mounted(kinds)
    assert files == {f"{folder}/{pack}/{name}": text for pack in packs for name, text in packs[pack].items()}
    for path, text in files.items():
        (copy := tmp_path / Path(path).relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text.encode())
    assert [(pack.name, pack.faults) for pack in read_packs(tmp_path)] == [(name, []) for name in packs]


def test_a_changed_pack_rolls_the_pods(chart):
    def checksum(text):
        kinds = chart.render({"packs": {"inline": {"a": {"a.yaml": text}}}})
        return template(kinds)["metadata"]["annotations"]["checksum/packs"]

    assert checksum("one") == checksum("one") != checksum("two")


def test_packs_from_the_image_and_an_existing_config_map(chart):
    kinds = chart.render({"packs": {"imagePath": "/srv/packs/", "configMaps": {"support": "mine"}}})
    assert variables(kinds)["AW_SERVE_PACKS"] == "/srv/packs"
    volumes = {volume["name"]: volume.get("configMap") for volume in template(kinds)["spec"]["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container(kinds)["volumeMounts"]}
    assert mounts == {"/tmp": None, "/srv/packs/support": {"name": "mine"}}


def test_keda_keeps_one_replica_by_default(chart):
    kinds = chart.render(REDIS | {"keda": KEDA})
    assert kinds["ScaledObject"][0]["spec"]["minReplicaCount"] == 1
    assert "replicas" not in kinds["Deployment"][0]["spec"]
    assert "Job" not in kinds


def test_keda_is_given_an_account_id_that_differs_from_the_name(chart):
    kinds = chart.render(REDIS | {"keda": KEDA | {"account": "shop", "accountID": "ABC123"}})
    found = kinds["ScaledObject"][0]["spec"]["triggers"][0]["metadata"]
    assert (found["account"], found["accountID"]) == ("shop", "ABC123")


def test_scaling_to_zero_wakes_on_one_request(everything):
    scaled = everything["ScaledObject"][0]["spec"]
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"], scaled["pollingInterval"]) == (0, 5, 2)
    assert scaled["scaleTargetRef"]["name"] == everything["Deployment"][0]["metadata"]["name"]
    assert scaled["triggers"][0]["metadata"] == {
        "natsServerMonitoringEndpoint": "nats.nats.svc:8222",
        "useHttps": "false",
        "account": "$G",
        "stream": "batch",
        "consumer": "batch-workers",
        "lagThreshold": "100",
        "activationLagThreshold": "0",
    }


def test_the_hook_sets_up_the_replicas_queue_and_needs_no_pack(everything):
    assert "pre-install" in everything["Job"][0]["metadata"]["annotations"]["helm.sh/hook"].split(",")
    assert container(everything, "Job")["args"] == ["setup"]
    assert variables(everything, "Job") == {
        name: value
        for name, value in variables(everything).items()
        if name not in ("AW_SERVE_PACKS", "AW_SERVE_TENANTS", "AW_SERVE_CREDENTIALS_DIR", "OPENAI_API_KEY")
    }
    assert not any("configMap" in volume for volume in template(everything, "Job")["spec"]["volumes"])


def test_a_database_is_migrated_by_a_hook_and_reaches_the_replicas_and_the_console(chart, everything):
    secret = {"name": "database", "key": "url"}
    rendered = chart.render({"nats": {"url": "nats://n"}, "database": {"urlSecret": secret}})
    assert "pre-upgrade" in rendered["Job"][0]["metadata"]["annotations"]["helm.sh/hook"]
    for item in (*rendered["Job"], *everything["Deployment"]):
        env = item["spec"]["template"]["spec"]["containers"][0]["env"]
        assert {"name": "AW_SERVE_DATABASE_URL", "valueFrom": {"secretKeyRef": secret}} in env


def test_having_no_replica_is_an_alert_unless_it_scales_to_zero(chart, everything):
    def alerts(kinds):
        return {rule["alert"] for rule in kinds["PrometheusRule"][0]["spec"]["groups"][0]["rules"]}

    assert alerts(chart.render(chart.everything | {"keda": KEDA})) - alerts(everything) == {"AwServeDown"}


def test_egress_is_limited_only_by_given_rules_and_keeps_dns(chart, everything):
    bare = chart.render({"networkPolicy": {"enabled": True}})["NetworkPolicy"][0]["spec"]
    assert (bare["policyTypes"], bare.get("ingress")) == (["Ingress"], None)
    full = everything["NetworkPolicy"][0]["spec"]
    assert full["policyTypes"] == ["Ingress", "Egress"]
    assert {port["port"] for rule in full["egress"] for port in rule["ports"]} == {53, 443, 4222, 6379}


def test_the_longest_release_name_fits(chart):
    kinds = chart.render(chart.everything, release="r" * 52)
    names = {kind: items[0]["metadata"]["name"] for kind, items in kinds.items()}
    assert (
        max(
            map(
                len,
                [
                    names["Service"],
                    names["Job"],
                    names["console Service"],
                    "keda-hpa-" + names["ScaledObject"],
                ],
            )
        )
        <= 63
    )


@pytest.mark.parametrize("redis", [REDIS["redis"], {"urlSecret": {"name": "redis", "key": "url"}}])
def test_several_replicas_with_redis(chart, redis):
    assert chart.render({"replicas": 2, "redis": redis})["Deployment"][0]["spec"]["replicas"] == 2


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"replicas": 2}, "replicas is 2, and more than one replica needs a shared ledger"),
        ({"keda": KEDA}, "keda.maxReplicas is 10, and more than one replica needs a shared ledger"),
        (REDIS | {"keda": {"enabled": True}}, "set keda.monitoringEndpoint"),
        (REDIS | {"keda": KEDA | {"minReplicas": 11}}, "keda.minReplicas is above"),
        (REDIS | {"keda": KEDA, "nats": {"jetstream": False}}, "needs nats.jetstream"),
        ({"nats": {"url": ""}}, "set nats.url or nats.urlSecret"),
        ({"nats": {"url": "nats://me:hunter2@nats:4222"}}, "nats.url holds credentials"),
        ({"redis": {"url": "redis://redis?password=hunter2"}}, "redis.url holds credentials"),
        ({"env": {"OPENAI_API_KEY": "hunter2"}}, "env.OPENAI_API_KEY is a secret"),
        ({"env": {"AW_SERVE_DRAIN_SECONDS": 600}}, "AW_SERVE_DRAIN_SECONDS has a value of its own"),
        ({"alerts": {"enabled": True}}, "need serviceMonitor.enabled"),
        ({"packs": {"inline": {"a": {"a.yaml": ""}}, "configMaps": {"a": "b"}}}, "the pack a is in both"),
        ({"packs": {"configMaps": {"Not_A_Label": "b"}}}, "Not_A_Label"),
        (
            {"console": {"enabled": True, "usersSecret": {"name": "a", "key": "b"}}},
            "console reads the ledger",
        ),
        (REDIS | {"console": {"enabled": True}}, "set console.usersSecret"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"nats": {"subjects": ["agentic.>"]}}, "subjects"),
        ({"redis": {"urlSecret": {"name": "redis"}}}, "urlSecret"),
    ],
)
def test_refused(chart, values, said):
    done = chart.helm(values, "template", "chat")
    assert done.returncode != 0
    assert said in done.stderr
    assert "hunter2" not in done.stderr


def test_compose_has_real_settings_and_only_loopback_ports():
    services = YAML(typ="safe").load(ROOT / "compose.yaml")["services"]
    assert {port.split(":")[0] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    environment = services["aw-serve"]["environment"]
    assert {*environment, *services["console"]["environment"]} <= set(map(variable_of, Settings.model_fields))
    loadable = {
        pack.name
        for pack in read_packs(ROOT / "examples/packs")
        if not any(listing.file.mcp_servers for listing in pack.listings)
    }
    assert set(environment["GREENTIC_AW_WARM_PACKS"].split(",")) <= loadable


def test_the_tenants_file_is_mounted_and_a_change_rolls_no_pod(chart, everything, tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(
        mounted(everything)[variables(everything)["AW_SERVE_TENANTS"]]
    )
    table = Tenants(path).table
    assert (table["acme"], table["other"]) == (Terms(2.5, 50), Terms(max_queued=1_000_000))
    assert "AW_SERVE_TENANTS" not in variables(everything, "Job")
    changed = chart.render(chart.everything | {"tenants": {"inline": {"default": {"weight": 2}}}})
    assert template(changed) == template(everything)
    own = chart.render({"tenants": {"configMap": "ours"}})
    assert {"name": "tenants", "configMap": {"name": "ours"}} in template(own)["spec"]["volumes"]
    for bad in (
        {"inline": {"default": {"wieght": 2}}},
        {"inline": {"default": {"weight": 2}}, "configMap": "x"},
    ):
        assert chart.helm({"tenants": bad}, "template", "chat").returncode


def test_tenants_keys_and_a_packs_documents_are_mounted(chart):
    own, shared = {"name": "acme-keys", "key": "openai"}, {"name": "keys", "key": "main"}
    kinds = chart.render(
        {
            "credentials": {"tenants": {"acme": {"main": own}}, "shared": {"main": shared}},
            "packs": {"inline": {"shop": {"a.yaml": "agent", "help/a.md": "one", "help/more/a.md": "two"}}},
        }
    )
    folder = variables(kinds)["AW_SERVE_CREDENTIALS_DIR"]
    assert mounted(kinds) == {
        f"{folder}/acme/main": own,
        f"{folder}/main": shared,
        "/packs/shop/a.yaml": "agent",
        "/packs/shop/help/a.md": "one",
        "/packs/shop/help/more/a.md": "two",
    }
    assert not any("subPath" in mount for mount in container(kinds)["volumeMounts"])


def test_the_console_has_its_users_and_its_own_identity_and_no_providers_key(chart, everything):
    replica, console = variables(everything), variables(everything, "console Deployment")
    assert set(replica) - set(console) == {
        *("OPENAI_API_KEY", "AW_SERVE_CREDENTIALS_DIR"),
        *("AW_SERVE_NATS_TOKEN", "AW_SERVE_NATS_CREDS_FILE", "AW_SERVE_NATS_NKEY_FILE"),
    }
    assert {name: value for name, value in console.items() if replica.get(name) != value} == {
        "AW_SERVE_CONSOLE": "0.0.0.0:8080",
        "AW_SERVE_CONSOLE_USERS": "/etc/aw-serve-console/users.yaml",
        "AW_SERVE_NATS_USER": "operator",
        "AW_SERVE_NATS_PASSWORD": {"name": "console", "key": "password"},
    }
    found = container(everything, "console Deployment")
    assert (found["args"], found.get("envFrom")) == (["console"], None)
    assert {"name": "users", "mountPath": "/etc/aw-serve-console", "readOnly": True} in found["volumeMounts"]
    users = template(everything, "console Deployment")["spec"]["volumes"][-1]["secret"]
    assert (users["secretName"], users["items"]) == ("console", [{"key": "users", "path": "users.yaml"}])
    shared = chart.render(chart.everything | {"console": chart.everything["console"] | {"nats": {}}})
    assert variables(shared, "console Deployment")["AW_SERVE_NATS_USER"] == "worker"


def test_the_console_and_the_replicas_are_selected_apart(chart, everything):
    pods = [template(everything, kind)["metadata"]["labels"] for kind in ("console Deployment", "Deployment")]
    (service,) = everything["console Service"]
    for selector in (
        service["spec"]["selector"],
        everything["console Deployment"][0]["spec"]["selector"]["matchLabels"],
        everything["console NetworkPolicy"][0]["spec"]["podSelector"]["matchLabels"],
    ):
        assert [selects(selector, labels) for labels in pods] == [True, False]
    assert not selects(everything["Service"][0]["spec"]["selector"], pods[0])
    assert (
        service["spec"]["ports"][0]["name"] != everything["ServiceMonitor"][0]["spec"]["endpoints"][0]["port"]
    )
    assert template(chart.render(chart.everything | {"console": {}})) == template(everything)


def test_the_replicas_alone_get_the_receivers_and_roll_when_they_change(chart):
    values = chart.everything | {"consoleUrl": "https://console.example"}
    one, other = (chart.render(values | {"notify": [{"url": f"https://{host}.example"}]}) for host in "ab")
    assert json.loads(mounted(one)[variables(one)["AW_SERVE_NOTIFY"]]) == [{"url": "https://a.example"}]
    assert variables(one)["AW_SERVE_CONSOLE_URL"] == "https://console.example"
    assert (template(one) != template(other), "AW_SERVE_NOTIFY" in variables(one, "Job")) == (True, False)
