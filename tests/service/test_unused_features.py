"""An agent that uses no optional feature, on a replica whose other pack uses them all."""

import json
import shutil

from tests.harness.desk import RECORDED, agent, open_desk

LIBRARIES = {"tantivy", "pypdf", "numpy", "phonenumbers", "mcp", "pydantic_ai", "jsonschema"}
LIBRARIES |= {"bs4", "lxml", "mammoth", "markdown_it", "openpyxl", "pptx"}


async def test_a_plain_agent_loads_no_features_library_and_stores_no_features_keys(world):
    open_desk(world, **{name: spec for name, spec in RECORDED.items() if name != "finder"})
    (plain := world.folder / "packs" / "plain").mkdir()
    shutil.copy(world.folder / "packs" / "own" / "tools.py", plain)
    (plain / "payer.json").write_text(json.dumps(agent("find", 50)))
    replica = await world.start(PYTHONPROFILEIMPORTTIME=1, results_stream="", audit_stream="")

    def imported():
        return {line.rpartition("|")[2].strip() for line in replica.text.splitlines()}

    assert (await world.ask("payer")).code == "ok"
    await world.drained()
    assert imported() & LIBRARIES == set()
    async with world.redis() as redis:
        session = (await world.key("history")).removesuffix(b":history")
        kinds = {key.removeprefix(session).decode() for key in await redis.keys(session + b":*")}
    assert {kind.split(":")[1] for kind in kinds} == {
        "history",
        "journal",
        "result",
        "records",
        "shared",
        "recorded",
    }

    assert (await world.ask("keeper")).code == "approval_required"
    assert "tantivy" in imported()
