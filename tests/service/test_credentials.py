"""Each tenant's own key."""

import pytest

from aw_mock import FakeProvider
from aw_runtime import Agent, ModelError, Session
from aw_runtime.providers import credentials
from aw_runtime.providers.credentials import read_key


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := folder / "draft").write_bytes(content.encode() if isinstance(content, str) else content)
        draft.rename(folder / name)
    return folder


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_two_tenants_use_one_agent_and_a_key_is_rotated(world, provider):
    keys = put(world.folder / "keys", {"acme/main": "key-of-acme\n", "zed/main": "key-of-zed"})
    with FakeProvider(["ok"]) as fake:
        url = fake.url + "/v1" * (provider == "openai")
        world.serve_agents(
            a={"llm": {"provider": provider, "model": "m", "base_url": url, "credential_ref": "main"}}
        )
        replica = await world.start(
            credentials_dir=keys, warm="*", OPENAI_API_KEY="ours", ANTHROPIC_API_KEY="ours"
        )

        async def key_of(tenant):
            answer = await world.ask("a", tenant=tenant)
            return fake.headers[-1]["Authorization"].split()[-1] if answer.code == "ok" else answer.code

        tenants = ("acme", "new", "zed")
        assert [await key_of(tenant) for tenant in tenants] == ["key-of-acme", "invoke_failed", "key-of-zed"]
        put(keys, {"acme/main": "second-of-acme", "main": "key-of-all"})
        assert [await key_of(tenant) for tenant in tenants] == ["second-of-acme", "key-of-all", "key-of-zed"]
        fake.fail(401, message="Incorrect key: key-of-zed")
        assert (await key_of("zed"), len(fake.requests)) == ("invoke_failed", 6)
    assert f"needs the file new/main or main in {keys}" in replica.text
    kept = replica.text + await world.stored_text() + str(world.answers)
    assert "key-of-" not in kept and "second-of-" not in kept


async def test_with_no_folder_the_environments_key_is_used_with_a_warning(world):
    with FakeProvider(["ok"]) as fake:
        llm = {
            "provider": "openai",
            "model": "m",
            "base_url": f"{fake.url}/v1",
            "credential_ref": "vault://a/b",
        }
        world.serve_agents(a={"llm": llm})
        replica = await world.start(GREENTIC_LLM_API_KEY="ours")
        assert ((await world.ask("a")).code, fake.headers[0]["Authorization"]) == ("ok", "Bearer ours")
    assert "AW_SERVE_CREDENTIALS_DIR is not set" in replica.text


def test_no_name_leads_outside_its_own_folder(tmp_path):
    keys = put(tmp_path, {"main": "outside", "keys/acme/main": "acme", "keys/..data/main": "hidden"}) / "keys"
    for tenant, ref in [
        ("..", "main"),
        (".", "main"),
        ("..data", "main"),
        ("b/../acme", "main"),
        ("b", "acme/main"),
        ("b", "acme"),
    ]:
        with pytest.raises(ModelError, match="needs the file"):
            read_key(keys, tenant, ref)
    put(keys, {"acme/vault%3A%2F%2Fa": "\ufeffodd\r\n", "main": "shared"})
    assert (read_key(keys, "acme", "vault://a"), read_key(keys, "main", "main")) == ("odd", "shared")


@pytest.mark.parametrize("content", ["", "\n", "KEY = abc", "a\nb", "abc".encode("utf-16")])
def test_a_tenant_whose_file_is_spoilt_doesnt_get_the_shared_key(tmp_path, content):
    with pytest.raises(ModelError, match="acme/main must hold a key and nothing else"):
        read_key(put(tmp_path, {"main": "shared", "acme/main": content}), "acme", "main")


async def test_a_fallback_stands_in_for_a_missing_key_and_idle_clients_are_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("AW_SERVE_CREDENTIALS_DIR", str(put(tmp_path, {"spare": "spare-key"})))
    monkeypatch.setattr(credentials, "MAX_IDLE", 1)
    with FakeProvider(["ok"]) as fake:
        llm = {"provider": "openai", "model": "m", "base_url": f"{fake.url}/v1"}
        agent = Agent(llm=llm | {"credential_ref": "main", "fallbacks": [llm | {"credential_ref": "spare"}]})
        for tenant in "abcd":
            put(tmp_path, {f"{tenant}/main": f"key-{tenant}"} if tenant != "b" else {})
            assert (await Session(agent, tenant=tenant).send("hi")).success
        assert [*agent._model._clients] == ["key-c", "key-d"]
        await agent.aclose()
    assert [headers["Authorization"][7:] for headers in fake.headers] == [
        "key-a",
        "spare-key",
        "key-c",
        "key-d",
    ]
