"""An agent whose file is broken is known only to the tenants that the file names."""

import pytest

from aw_serve.packs.folder import read_packs
from aw_serve.packs.listing import Directory
from tests.harness.console import Console

LLM = "llm: {provider: mock, script: [hi]}\n"
BROKEN = "llm: {provider: mock, script: [hi\n"
EVERYONE = ["acme", "globex", "default"]


@pytest.mark.parametrize(
    ("suffix", "content", "tenants"),
    [
        ("yaml", BROKEN + "tenants: [globex]", ["globex"]),
        ("yaml", "tenants: ['globex',\n  \"acme\"]  # Not default\n" + BROKEN, ["acme", "globex"]),
        ("yaml", "tenants:\n  - globex  # Not acme\n\n  # - acme\n" + BROKEN, ["globex"]),
        ("yaml", "tenants:\r\n- globex\r\n" + BROKEN, ["globex"]),
        ("yaml", "tenants: [globex\n" + LLM, ["globex"]),
        ("yaml", LLM + " tenants: [globex]", ["globex"]),
        ("yaml", (LLM + "tenants: [globex]").encode("utf-16"), ["globex"]),
        ("json", '{"llm": {"provider": "mock",}, "tenants": ["globex"]}', ["globex"]),
        ("json", '{"llm": {"provider": "mock"} "tenants": ["globex"]}', ["globex"]),
        ("yaml", LLM + "tenant: globex", ["globex"]),
        ("yaml", LLM + "tennants: [globex]", ["globex"]),
        ("yaml", LLM + "Tenants: [globex]", ["globex"]),
        ("yaml", "llm:\n  provider: mock\n  tenants: [globex]", ["globex"]),
        ("yaml", LLM + "tenants [globex]", ["globex"]),
        ("yaml", LLM + "tenants:", []),
        ("yaml", LLM + "tenants: []", []),
        ("yaml", BROKEN + "tenants: *ours", []),
        ("yaml", LLM + "tenants: [globex]\ntenants: [acme]", []),
        ("yaml", LLM + "#" * 2**20 + "\ntenants: [globex]", []),
        ("yaml", BROKEN, EVERYONE),
        ("yaml", BROKEN + "system_prompt: You help our tenants with repairs.", EVERYONE),
    ],
    ids=lambda value: repr(value)[:70],
)
def test_only_its_own_tenants_find_a_broken_agent(tmp_path, suffix, content, tenants):
    (tmp_path / f"merger.{suffix}").write_bytes(content if isinstance(content, bytes) else content.encode())
    directory = Directory(packs := read_packs(tmp_path))
    assert packs[0].faults
    assert [tenant for tenant in EVERYONE if directory.find(tenant, "merger")] == tenants
    assert set(directory.tenants) <= set(tenants)


def test_no_shared_agent_stands_in_for_one_whose_tenants_cant_be_told(tmp_path):
    for pack, content in (("shared", LLM), ("own", LLM + "tenants: [acme]\ntenants: [acme]")):
        (tmp_path / pack).mkdir()
        (tmp_path / pack / "support.yaml").write_text(content)
    assert Directory(read_packs(tmp_path)).find("acme", "support")[0].name == "own"


def test_letters_are_still_redacted_for_an_agent_whose_tenants_cant_be_told(tmp_path):
    (tmp_path / "merger.yaml").write_text(BROKEN + "tenants: *ours\nredact: [email]")
    assert [bool(listing.redact) for _, listing in Directory(read_packs(tmp_path)).agents_of("acme")] == [
        True
    ]


async def test_no_response_or_page_names_a_broken_agent_to_another_tenant(world):
    (pack := world.folder / "packs" / "private").mkdir(parents=True)
    (pack / "merger.yaml").write_text("tenants: [globex]\n" + BROKEN)
    (pack / "layoffs.yaml").write_text("tenants: *ours\n" + LLM)
    (pack / "open.yaml").write_text(LLM)
    world.configure(packs=pack.parent)
    console = Console(world)
    async with console.http:
        await world.start()
        await console.start()
        codes = [(await world.ask(agent, tenant="acme")).code for agent in ("merger", "layoffs", "open")]
        assert codes == ["agent_not_found", "agent_not_found", "invoke_failed"]
        assert (await world.ask("merger", tenant="globex")).code == "invoke_failed"
        assert "merger" in (await console.get("/playground", tenant="globex")).text
        runs = [f"/runs/{run['run_id']}" for run in (await console.get("/v1/runs", "acme")).json["runs"]]
        for path in (
            "/playground",
            "/playground/faults",
            "/v1/status",
            "/v1/runs",
            "/overview",
            "/runs",
            *runs,
        ):
            page = await console.get(path, "acme", **{"health": 1} if path == "/overview" else {})
            assert (path, page.status, "merger" in page.text, "layoffs" in page.text) == (
                path,
                200,
                False,
                False,
            )
