import json
import re
import sys

import pytest

from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import read_packs
from aw_serve.packs.pack import Pack
from aw_serve.testing import open_session

MOCK = "llm: {provider: mock, script: [{text: hi}]}\n"
PII = "greentic:guardrail/pii"
YAML = f"system_prompt: |\n  Réponds.\n  Vite.\nopening_message: no\n{MOCK}"
FIELDS = {
    "system_prompt": "Réponds.\nVite.\n",
    "opening_message": "no",
    "llm": {"provider": "mock", "script": [{"text": "hi"}]},
}
GREENTIC = {
    "agent_id": "theirs",
    "system_prompt": "Help.",
    "tools": [
        {
            "extension_id": "greentic.shop",
            "tool_name": "find",
            "usage_note": "Use it first.",
            "input_schema": {},
        }
    ],
    "guardrails": [],
    "memory": {"short_term": None},
    "knowledge": None,
    "conversational": False,
    "on_text_while_parked": "cancel",
    "opening_message": None,
    "llm": {"provider": "openai", "model": "gpt-4o-mini", "credential_ref": None},
    "limits": {
        "timeout": 30,
        "llm_retry_backoff": 500,
        "provider_failure_message": None,
        "daily_token_cap_per_tenant": None,
    },
}
TOOLS = """
from aw_runtime import tool
from . import policy

@tool(effect="read")
def find():
    "Find."
    return policy.N
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("café.yaml", YAML),
        ("cafe\u0301.yaml", YAML),
        ("café.YML", "\ufeff" + YAML.replace("\n", "\r\n")),
        ("café.yml", f"---\n{YAML}tools:\nlimits:\n...\n"),
        ("café.Json", "\ufeff" + json.dumps(FIELDS, indent="\t", ensure_ascii=False).replace("\n", "\r\n")),
    ],
)
def test_an_agent_file_may_have_a_bom_crlf_or_an_extension_in_capitals(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    (pack,) = read_packs(tmp_path)
    assert (pack.name, pack.faults) == ("default", [])
    assert pack.listings[0].spec.model_dump(exclude_defaults=True) == {"agent_id": "café", **FIELDS}


def test_packs_are_read_from_a_mounted_config_map(tmp_path):
    (data := tmp_path / "..2026_01_01" / "shop").mkdir(parents=True)
    (data / "a.yaml").write_text(MOCK)
    (tmp_path / "..data").symlink_to("..2026_01_01")
    (tmp_path / "shop").symlink_to("..data/shop")
    (tmp_path / ".a.yaml.swp").write_text("?")
    assert [(pack.name, len(pack.listings), pack.faults) for pack in read_packs(tmp_path)] == [
        ("shop", 1, [])
    ]


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MOCK + "system_promt: x", "system_promt: unknown key; did you mean `system_prompt`"),
        (MOCK + "limits: {max_iters: 2}", r"limits.max_iters: unknown key; did you mean `max_iter`"),
        (MOCK + "limits: {max_iterations: 2}", "did you mean `max_iter`"),
        (MOCK + "max_tokens: 2", "did you mean `llm.max_tokens` or `budgets.max_tokens`"),
        (MOCK + "tools: [{tool_name: a, aproval: true}]", r"tools\[0\].aproval: .* `approval`"),
        (MOCK + "mcp_servers: {t: {comand: [x]}}", "mcp_servers.t.comand: .* `command`"),
        (MOCK + "colour: [blue]", "colour: unknown key; remove it, or use one of"),
        (MOCK + "prompt: x", "prompt: unknown key; did you mean `system_prompt`"),
        (MOCK + "temperature: 1", "temperature: unknown key; did you mean `llm.temperature`"),
        (MOCK + "guardrail:", "guardrail: unknown key"),
        (MOCK + MOCK, 'line 2: duplicate key "llm"; remove one'),
        (MOCK + "limits: {timeout: 30s}", "limits.timeout: make it a valid number"),
        (MOCK + "limits: {max_iter: true}", "limits.max_iter: make it a valid integer"),
        (MOCK + "limits: {max_iter: '1.000'}", "limits.max_iter: make it a valid integer"),
        (MOCK + "limits: {timeout: '1,5'}", "limits.timeout: make it a valid number"),
        (MOCK + "limits: {max_iter: 1.000}", "limits.max_iter: make it a valid integer"),
        (MOCK + "tenants: acme", "tenants: make it a valid list"),
        (MOCK + "tenants:", "tenants: make it a valid list"),
        (MOCK + "opening_message: 2026-01-01", "opening_message: make it a string, by putting it in quotes"),
        (MOCK + "guardrails: [{cap_id: pii}]", "did you mean `greentic:guardrail/pii`"),
        (MOCK + "guardrails: [{cap_id: 'acme:guardrail/tone'}]", "write an object with on_user_message"),
        (MOCK + "guardrails: [{cap_id: policy}]", "guardrails: give module one of the methods"),
        (MOCK + "guardrails: [{cap_id: x, mode: warn}]", r"guardrails\[0\].mode: make it 'enforce' or"),
        (
            MOCK + f"guardrails: [{{cap_id: '{PII}', config: {{block_list: [a]}}}}]",
            "it takes only `blocklist`",
        ),
        (MOCK + f"guardrails: [{{cap_id: '{PII}', config: {{blocklist: a}}}}]", "a list of strings"),
        (MOCK + "redact: [cards]", "`cards` is not in .* the built-in kinds are card, email"),
        (MOCK + "redact: card", "redact: make it a valid list"),
        (MOCK + "redact: true", "redact: make it a valid list"),
        (MOCK + "memory: true", "memory: make it a mapping, with keys such as short_term, long_term"),
        (MOCK + "memory: {longterm: true}", "did you mean `long_term`"),
        (MOCK + "memory: {long_term: {provder: a}}", "memory.long_term: `provder` is an unknown key"),
        (MOCK + "knowledge: {path: help}", "knowledge.path: make the folder .*help"),
        (MOCK + "knowledge: {path: ../other}", "name a subfolder of the pack"),
        (MOCK + "knowledge: {pth: help}", "did you mean `path`"),
        (MOCK + "knowledge: {tool: find}", "find must take the query"),
        (MOCK + "knowledge: {embedding: {base_url: 'http://a'}}", "knowledge.embedding: add `model`"),
        ("llm: {provider: mok}", "check the provider's name: `mok` isn't `mock`"),
        (MOCK + "on_text_while_parked: queue", "on_text_while_parked: make it 'cancel' or 'side_turn'"),
        (MOCK + "output_schema: {type: thing}", "output_schema: correct the JSON Schema"),
        (MOCK + "tools: [{extension_id: 'mcp:t', tool_name: x}]", "add it to mcp_servers"),
        (MOCK + "limits:\n\tmax_iter: 2", "line 3: YAML allows no tab"),
        (MOCK + "budgets: {max_cost_usd: 1}", "budgets.max_cost_usd: .* add `pricing`"),
        (MOCK + "tools: [fnid]", "tools: `fnid` is not in the pack's tools.py; did you mean `find`"),
        (MOCK + "tools: [policy]", "tools: `policy` is not a tool"),
        (MOCK + "tools: [find, find]", "tools: two are called find"),
        (MOCK + "middleware: [redact]", "middleware: `redact` is not in"),
        (
            "llm: {provider: openai, model: m, credential_ref: ..}",
            "llm.credential_ref: .* can't start with a dot",
        ),
        ("llm: {provider: mock}", "llm.script: add"),
        ("system_prompt: x", "llm: it is required"),
        ("", "write one agent"),
        ("system_prompt:\xa0x\n" + MOCK, "no-break spaces"),
        (MOCK.encode("utf-16"), "save it as UTF-8"),
        ("system_prompt: é".encode("cp1252"), "save it as UTF-8"),
        (MOCK + "#" * 2**20, "over 1 MiB"),
        (BOMB, "aliases expand"),
        ('{"llm": {"provider": "a", "provider": "b"}}', 'duplicate key "provider"'),
        ('{"llm": 1,\n}', "it is not valid JSON .* no comma before"),
    ],
    ids=lambda value: str(value)[-30:].replace("\0", ""),
)
async def test_a_fault_names_the_file_the_key_and_what_to_do(tmp_path, content, message):
    path = tmp_path / ("a.json" if content[:1] == "{" else "a.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "policy.py").write_text("N = 1")
    with pytest.raises(PackFault, match=f"{re.escape(str(path))}: .*{message}"):
        async with open_session(tmp_path, "a", script=["hi"]):
            pass


async def test_a_pack_whose_tools_are_in_a_misnamed_file_is_told_that_it_has_no_tools_py(tmp_path):
    (tmp_path / "a.yaml").write_text(MOCK + "tools: [find]")
    (tmp_path / "tool.py").write_text(TOOLS)
    with pytest.raises(PackFault, match=r"tools\.py; the pack has no such file"):
        async with open_session(tmp_path, "a"):
            pass


async def test_a_greentic_file_loads_and_packs_keep_same_named_modules_apart(tmp_path):
    for number, tenants in enumerate([{}, {"tenants": ["acme"]}]):
        (pack := tmp_path / f"pack{number}").mkdir()
        (pack / "agent.json").write_text(json.dumps(GREENTIC | tenants))
        (pack / "tools.py").write_text(TOOLS)
        (pack / "policy.py").write_text(f"N = {number}")
    for tenant, number in (("other", 0), ("acme", 1)):
        async with open_session(
            tmp_path, "theirs", tenant=tenant, script=[{"tool_calls": [{"name": "find"}]}, "ok"]
        ) as session:
            assert (await session.send("hi")).trail[1]["result"] == number
            assert (
                session._team[session._spec.agent_id]._toolkit.tools["find"].schema.description
                == "Find.\n\nUse it first."
            )
    digests = [pack.digest for pack in read_packs(tmp_path)]
    (pack / "policy.py").write_text("N = 2")
    assert [pack.digest == digest for pack, digest in zip(read_packs(tmp_path), digests, strict=True)] == [
        True,
        False,
    ]


def test_two_agents_with_one_id_and_tenant_clash(tmp_path):
    for name in ("a.yaml", "a.yml"):
        (tmp_path / name).write_text(MOCK)
    assert "a.yaml has the id `a` too" in read_packs(tmp_path)[0].faults[0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("@tool(effect='read')\ndef f(ctx, x: int): ...", "write `ctx: ToolContext`"),
        ("@tool(effect='read')\ndef f(x: type(tool)): ...", "the tool f must have JSON types"),
        ("@tool(effect='read', approval=lambda args: True)\ndef f(): ...", r"function of \(args, ctx\)"),
        ("async def lifespan(): yield", "put @asynccontextmanager"),
        ("class M:\n  def beforeModel(self, a, b): ...\nm = M()", "did you mean `before_model`"),
        ("raise KeyboardInterrupt", "line 2: KeyboardInterrupt"),
        ("def lifespan(app): ...", r"lifespan must be a function of \(\)"),
        ("class M:\n  def on_user_message(self, text): ...\nm = M()", r"function of \(text, ctx\)"),
    ],
)
async def test_a_mistake_in_tools_py_is_found_before_any_turn(tmp_path, code, message):
    (tmp_path / "a.yaml").write_text("llm: {provider: mock, script: [hi]}\nmiddleware: [m]")
    (tmp_path / "tools.py").write_text(f"from aw_runtime import tool\n{code}")
    with pytest.raises(PackFault, match=message):
        async with open_session(tmp_path, "a"):
            pass


@pytest.mark.parametrize("code", ["raise ValueError", "m = 1"], ids=["import", "after it"])
async def test_a_pack_that_fails_to_load_leaves_no_module(tmp_path, code):
    (tmp_path / "a.yaml").write_text(MOCK + "middleware: [m]")
    (tmp_path / "tools.py").write_text(f"from . import policy\n{code}")
    (tmp_path / "policy.py").write_text("")
    before = {name for name in sys.modules if name.startswith("aw_pack")}, [*sys.meta_path]
    assert not await Pack(*read_packs(tmp_path)).load()
    assert ({name for name in sys.modules if name.startswith("aw_pack")}, sys.meta_path) == before


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("llm: {provider: OpenAI, model: M}", "llm: {provider: openai, model: M}"),
        (
            "llm: {provider: MOCK, script: ['42', 'no'], temperature: '0.5', cache: 'False', reasoning: High}",
            "llm: {provider: mock, script: ['42', 'no'], temperature: 0.5, cache: false, reasoning: high}",
        ),
        ("limits: {max_iter: '6', timeout: ' 1.5 '}", "limits: {max_iter: 6, timeout: 1.5}"),
        ("limits: {max_iter: 6.0}", "limits: {max_iter: 6}"),
        ("on_tool_error: Stop\nopening_message: '7'", "on_tool_error: stop\nopening_message: '7'"),
        ("conversational: 'false'\nattachments: 'TRUE'", "conversational: false\nattachments: true"),
        ("knowledge: 'true'\nmemory: {long_term: yes}", "knowledge: true\nmemory: {long_term: true}"),
        ("memory: {long_term: 'false'}\npark_timeout: '60'", "park_timeout: 60"),
        (
            "tools: ['on', {tool_name: a, effect: WRITE, approval: 'true'}]",
            "tools: ['on', {tool_name: a, effect: write, approval: true}]",
        ),
        ("guardrails: [{cap_id: a, mode: Monitor}]", "guardrails: [{cap_id: a, mode: monitor}]"),
    ],
)
def test_settings_may_be_quoted_and_choices_capitalised(tmp_path, typed, clean):
    def read(content):
        (tmp_path / "a.yaml").write_text(content if content.startswith("llm") else MOCK + content)
        (pack,) = read_packs(tmp_path)
        assert pack.faults == []
        return pack.listings[0].file

    assert read(typed) == read(clean)


async def test_a_kind_to_redact_may_have_capitals(tmp_path):
    (tmp_path / "a.yaml").write_text(MOCK + "redact: [Email]")
    async with open_session(tmp_path, "a", script=["Ask ann@shop.example"]) as session:
        assert (await session.send("hi")).response == "Ask [REDACTED_EMAIL]"
