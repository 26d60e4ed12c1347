"""Agents in the shapes that Greentic writes, driven as its runner drives them."""

import json

import pytest
from ruamel.yaml import YAML

from aw_mock import FakeProvider
from aw_serve.packs.folder import read_packs
from aw_serve.testing import open_session
from tests.harness import desk
from tests.harness.embedder import Embedder
from tests.harness.obedient import Obedient, order
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP
from tests.runtime.kit import call


def binding(provider, capability, **params):
    return {
        "provider": provider,
        "capability": f"cap://{capability}",
        "params": params,
        "credential_ref": "vault://a/b",
    }


PLAIN = {"system_prompt": "Help.", "tools": [], "llm": {"provider": "openai", "model": "gpt-4o-mini"}}
FULL = PLAIN | {
    "agent_id": "full",
    "tools": [{"extension_id": "host", "tool_name": "remember"}],
    "guardrails": [
        {
            "cap_id": "greentic:guardrail/pii",
            "offer_id": None,
            "config": {"blocklist": ["Project X"]},
            "mode": "enforce",
        },
        {"cap_id": "greentic:guardrail/injection", "offer_id": "an-offer", "config": None, "mode": "monitor"},
        {"cap_id": "greentic:guardrail/secrets", "config": {}},
        "greentic:guardrail/profanity",
    ],
    "llm": {
        "provider": "openai",
        "model": "gpt-4o-mini",
        "credential_ref": "3f2b7c1e-0000-4000-8000-000000000001",
    },
    "limits": {"max_iter": 8, "timeout": 60, "llm_retry_backoff": 250, "daily_token_cap_per_tenant": None},
    "memory": {
        "short_term": binding("redis", "memory/short-term", ttl_seconds=60, password="hunter2"),
        "long_term": {"provider": "chronicle", "capability": "cap://memory/long-term"},
    },
    "knowledge": {
        "knowledge": binding("provider.knowledge.chronicle", "dw.knowledge"),
        "embedding": binding("provider.embedding.openai", "dw.embedding", model="small"),
        "top_k": 3,
    },
    "conversational": True,
    "on_text_while_parked": "cancel",
    "opening_message": "Hello!",
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content)) if path.suffix == ".json" else YAML().dump(content, path)


@pytest.mark.parametrize(
    ("name", "around"),
    [
        ("dw-agents.json", lambda agents: agents),
        ("agents.yaml", lambda agents: agents),
        ("team.yml", lambda agents: {"agents": agents}),
        (
            "pack.yaml",
            lambda agents: {
                "pack_id": "a.b",
                "version": "1.0.0",
                "flows": [{"id": "main"}],
                "agents": agents,
            },
        ),
    ],
)
async def test_a_file_that_maps_ids_to_agents(tmp_path, name, around):
    write(tmp_path / name, around({"full": FULL, "llm": PLAIN | {"agent_id": "another"}}))
    (pack,) = read_packs(tmp_path)
    assert (pack.faults, [a.agent_id for a in pack.listings]) == (
        [],
        ["full", "llm"],
    )
    assert "hunter2" not in (stored := pack.listings[0].spec.model_dump_json()) and "Project X" not in stored
    async with open_session(tmp_path, "full", script=(model := Obedient())) as session:
        assert (await session.send("damn")).sources == []
    names = ["remember", "recall", "save_memory", "recall_memory", "forget_memory", "end_conversation"]
    assert ([tool.name for tool in model.requests[0].tools], model.requests[0].messages[0].content) == (
        names,
        "****",
    )

    write(tmp_path / name, around({"good": PLAIN, "bad": PLAIN | {"system_promt": "x"}}))
    assert read_packs(tmp_path)[0].faults == [
        f"{tmp_path / name}: bad: system_promt: unknown key; did you mean `system_prompt`?"
    ]


@pytest.mark.parametrize(
    "off",
    [
        {"guardrails": [], "memory": {}, "knowledge": {"top_k": 5}, "conversational": False, "redact": []},
        {
            "memory": {"short_term": None, "long_term": {}},
            "knowledge": {"knowledge": None, "embedding": None, "top_k": 5},
        },
        {"llm": PLAIN["llm"] | {"credential_ref": ""}, "memory": {"short_term": False}, "knowledge": False},
    ],
)
def test_what_is_empty_stays_off_and_is_stored_as_before(tmp_path, off):
    for name, agent in (("off", PLAIN | off), ("plain", PLAIN)):
        write(tmp_path / name / "a.json", agent | {"tenants": [name]})
    first, second = (pack.listings[0].spec for pack in read_packs(tmp_path))
    assert first.model_dump_json() == second.model_dump_json()


def test_the_top_folders_documents_are_no_pack(tmp_path):
    write(tmp_path / "a.json", FULL)
    write(tmp_path / "knowledge" / "prices.json", [1])
    assert [(pack.name, pack.faults) for pack in read_packs(tmp_path)] == [("default", [])]


async def test_check_lists_all_that_only_greentic_can_run(world):
    refs = [
        ("greentic.tavily", "web-search"),
        ("flow:refund", "refund"),
        ("a2a:x", "ask"),
        ("mcp:crm", "find"),
    ]
    tools = [
        {"extension_id": e, "tool_name": n, "input_schema": {"properties": {"query": {}}}} for e, n in refs
    ]
    theirs = FULL | {
        "tools": tools,
        "guardrails": ["acme:guardrail/tone", "greentic:guardrail/profanity-filter"],
    }
    theirs["knowledge"] = {"knowledge": binding("provider.knowledge.chronicle-index", "dw.knowledge")}
    write((pack := world.folder / "packs") / "dw-agents.json", {"full": FULL, "theirs": theirs})
    code, said = await world.cli("check", "--packs", str(pack))
    advice = ["def web_search(query)", "the flow `flow:refund`", "def ask(query)", 'mcp_servers, as {"crm"']
    advice += ["write an object", "did you mean `greentic:guardrail/profanity`", "add `tool: ITS_NAME`"]
    faults = [line for line in said.splitlines() if line.startswith("  FAULT  ")]
    assert (code, [words in fault for words, fault in zip(advice, faults, strict=True)]) == (1, [True] * 7)
    assert "  ok     full: " in said and "there is nothing to search; make the folder" in said

    theirs |= {
        "tools": tools[:1],
        "guardrails": [],
        "knowledge": theirs["knowledge"] | {"tool": "web_search"},
    }
    write(pack / "dw-agents.json", {"theirs": theirs})
    (pack / "tools.py").write_text(
        "from aw_runtime import tool\n@tool(effect='read')\ndef web_search(query): ..."
    )
    async with open_session(pack, "theirs", script=(model := Obedient())) as session:
        assert ((await session.send("hi")).detail, model.requests[0].tools[0].name) == (None, "web-search")


@EACH_SETUP
async def test_a_conversation_ends_and_a_denial_leaves_it_open(world, setup):
    write((pack := world.folder / "packs" / "p") / "full.json", FULL)
    (pack / "knowledge").mkdir()
    (pack / "knowledge" / "sale.txt").write_text("Bicycles are on sale.")
    with FakeProvider(Obedient()) as fake:
        async with Embedder({"bicycle": 0, "bike": 0}, "embed-key") as embedder:
            embed = {
                "GREENTIC_KNOWLEDGE_EMBED_BASE_URL": embedder.url,
                "GREENTIC_KNOWLEDGE_EMBED_API_KEY": "embed-key",
            }
            world.configure(packs=pack.parent, GREENTIC_LLM_BASE_URL=f"{fake.url}/v1", **embed, **setup)
            replica = await world.start(audit_stream=f"{world.name}-audit" * ("jetstream" not in setup))

            async def say(text):
                ids = {"Greentic-Correlation-Id": "one-flow", "Greentic-Idempotency-Key": "one-flow"}
                heard = len(world.answers)
                await world.send("full", text, headers=ids, conversational=True)
                return (await until(lambda: world.answers[heard:]))[0]

            texts = [
                "",
                "Any bikes?",
                "Jailbreak Project X",
                order(call("end_conversation", final_message="Bye.")),
            ]
            greeting, found, denied, ended = [await say(text) for text in texts]
            embedder.failing = True
            assert (await world.ask("full", "bicycles")).output["sources"] == [{"source": "sale.txt"}]
    assert (greeting.output["reply"], found.output["sources"], embedder.models) == (
        "Hello!",
        [{"source": "sale.txt"}],
        {"small"},
    )
    assert (ended.body["ok"], ended.output["reply"], ended.output["terminated_by"]) == (
        True,
        "Bye.",
        "conversation_ended",
    )
    assert denied.body["error"] == {
        "code": "guardrail_denied",
        "message": denied.output["reply"],
        "retryable": False,
    }
    assert denied.output["guardrail"] == {"cap_id": "greentic:guardrail/pii", "direction": "inbound"}
    assert (denied.output["terminated_by"], "Project X" in str(fake.requests)) == ("guardrail_denied", False)
    assert len(replica.logged("search failed")) == 1
    labels = 'agent="full",cap_id="greentic:guardrail/pii",direction="inbound",outcome="denied"'
    assert await replica.metric(f"aw_guardrail_verdicts_total{{{labels}}}") == 1
    if not setup:
        await world.drained()
        (record,) = [record for record in await desk.audit(world) if record["kind"] == "guardrail"]
        assert record.items() >= (denied.output["guardrail"] | {"outcome": "denied"}).items()
        shown = (await world.cli("runs", "show", denied.output["run_id"]))[1]
        assert "guardrail greentic:guardrail/pii denies the inbound text" in shown


@pytest.mark.parametrize("dedup", ["auto", "key", "message"])
async def test_a_conversations_key_by_itself_makes_nothing_a_duplicate(world, dedup):
    await world.start(dedup=dedup)
    body = json.dumps({"target": "echo", "input": {"user_text": "yes"}}).encode()
    for header in ("Greentic-Correlation-Id", "Greentic-Idempotency-Key"):
        for more in ({}, {}, {"Greentic-Dispatch-Id": "d"}, {"Greentic-Dispatch-Id": "d"}):
            headers = {header: f"{header}::pack=p::flow=f", **more}
            await world.js.publish(f"{world.root}.request.v1", body, headers=headers)
            await world.drained()
    assert [len(answer.seen) for answer in world.answers] == [1, 2, 3, 3] * 2
