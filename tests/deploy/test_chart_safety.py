"""Which pods get which secrets, and how pods are replaced."""

import json

import pytest
from ruamel.yaml import YAML

from aw_serve.settings import Settings
from tests.deploy.test_chart import KEDA, REDIS, ROOT, container, template

OTHERS = {"console": "console Deployment", "setup": "Job"}


def mounting(name):
    return {
        "extraVolumes": [{"name": name, "secret": {"secretName": name}}],
        "extraVolumeMounts": [{"name": name, "mountPath": f"/{name}"}],
    }


@pytest.mark.parametrize("kind", OTHERS.values())
def test_only_replicas_get_what_may_hold_a_providers_key(chart, kind):
    keys = mounting("private-keys") | {
        "env": {"AW_SERVE_CREDENTIALS_DIR": "/private-keys"},
        "secretEnv": {"OPENAI_API_KEY": {"name": "private-providers", "key": "openai"}},
        "envFrom": [{"secretRef": {"name": "private-tools"}}],
        "credentials": {},
        "serviceAccountName": "private-role",
    }
    kinds = chart.render(chart.everything | keys)
    for name in ("keys", "providers", "tools", "role"):
        assert f"private-{name}" in json.dumps(template(kinds))
    assert "private-" not in json.dumps(template(kinds, kind))


def test_only_the_console_gets_the_secrets_that_its_users_file_names(chart):
    console = chart.everything["console"] | {"secretEnv": {"SHOP_SECRET": {"name": "own-shop", "key": "k"}}}
    kinds = chart.render(chart.everything | {"console": console})
    assert [kind for kind in ("Deployment", *OTHERS.values()) if "own-" in str(kinds[kind])] == [
        OTHERS["console"]
    ]


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_pods_may_have_volumes_and_an_account_of_their_own(chart, name):
    own = chart.everything.get(name, {}) | mounting("own-ca") | {"serviceAccountName": "own-account"}
    kinds = chart.render(chart.everything | {name: own})
    assert {"name": "own-ca", "mountPath": "/own-ca"} in container(kinds, OTHERS[name])["volumeMounts"]
    assert template(kinds, OTHERS[name])["spec"]["serviceAccountName"] == "own-account"
    assert [kind for kind in ("Deployment", *OTHERS.values()) if "own-" in str(kinds[kind])] == [OTHERS[name]]


@pytest.mark.parametrize(
    ("values", "strategy"),
    [
        ({"packs": {"imagePath": "/packs"}}, "Recreate"),
        ({}, "Recreate"),  # The image may set AW_SERVE_PACKS.
        ({"keda": KEDA | {"maxReplicas": 1}}, "Recreate"),
        (REDIS, "RollingUpdate"),
        ({"redis": {"urlSecret": {"name": "redis", "key": "url"}}}, "RollingUpdate"),
    ],
)
def test_with_no_redis_the_old_pod_stops_before_the_new_one_starts(chart, values, strategy):
    found = chart.render(values)["Deployment"][0]["spec"]["strategy"]
    assert (found["type"], "rollingUpdate" in found) == (strategy, strategy == "RollingUpdate")


def test_a_console_leaves_its_service_and_then_has_time_to_drain(chart, everything):
    program, seconds = container(everything, "console Deployment")["lifecycle"]["preStop"]["exec"]["command"]
    grace = template(everything, "console Deployment")["spec"]["terminationGracePeriodSeconds"]
    assert (program, grace) == ("sleep", int(seconds) + chart.everything["drainSeconds"] + 10)
    compose = YAML(typ="safe").load(ROOT / "compose.yaml")["services"]["console"]
    assert compose["stop_grace_period"] == f"{Settings().drain_seconds + 10:g}s"
