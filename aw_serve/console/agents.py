"""Lists a tenant's agents. The console reads the packs' files, and runs none of their code."""

from functools import partial

from aw_mock.scripted import canned_agent
from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.usercode import in_thread
from aw_serve.packs.folder import read_packs
from aw_serve.packs.listing import Directory
from aw_serve.settings import Settings


async def read_directory(settings: Settings) -> Directory:
    return Directory(await in_thread(partial(read_packs, settings.packs)) if settings.packs else ())


def agents_in(directory: Directory, settings: Settings, tenant: str) -> dict[str, AgentSpec | None]:
    """An agent whose file has a fault has no settings."""
    if not settings.packs:
        return {settings.agent_id: canned_agent(settings.agent_id, settings.reply)}
    ids = sorted({listing.agent_id for _, listing in directory.agents_of(tenant)})
    return {agent_id: found[1].spec for agent_id in ids if (found := directory.find(tenant, agent_id))}
