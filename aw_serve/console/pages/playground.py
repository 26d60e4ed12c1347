"""A chat with any agent. Its script uses `/v1/turns`, as a caller would."""

import secrets
from functools import partial

from fastapi import APIRouter, Request, Response

from aw_bridge.protocol.sessions import session_tag
from aw_mock.scripted import canned_agent
from aw_runtime.core.codec import Unreadable
from aw_runtime.engine.usercode import in_thread
from aw_serve.console.auth import Caller
from aw_serve.console.backend import Connections
from aw_serve.console.pages.render import render
from aw_serve.console.schemas import Id, Name
from aw_serve.dispatch.lookups import DEFAULT_TURNS, read_history
from aw_serve.packs.folder import read_packs
from aw_serve.packs.listing import Directory
from aw_serve.sessions.queries import session_status

router = APIRouter()


@router.get("/playground")
async def playground(
    request: Request,
    user: Caller,
    backend: Connections,
    agent: str = "",
    tenant: Name | None = None,
    session: Id | None = None,
) -> Response:
    settings = backend.settings
    user.check_tenant(tenant := tenant or next(iter(user.tenants), "default"))
    directory = Directory(await in_thread(partial(read_packs, settings.packs)) if settings.packs else ())
    ids = sorted({listing.agent_id for _, listing in directory.agents_of(tenant)})
    found = [each for agent_id in ids if (each := directory.find(tenant, agent_id))]
    agents = {listing.agent_id: listing.spec for _, listing in found}
    if not settings.packs:
        agents[settings.agent_id] = canned_agent(settings.agent_id, settings.reply)
    agent = agent or next(iter(agents), "")
    faults = next((pack.faults for pack, listing in found if listing.agent_id == agent), [])
    history, parked = None, None
    if session:
        tag = session_tag(tenant, "default", session)
        status = await session_status(backend.ledger, tag)
        parked = status["run_id"] if status["state"] == "parked" else None
        try:
            history = await read_history(backend.ledger, tag, DEFAULT_TURNS, None)
        except Unreadable:
            history = None
    return render(
        request,
        "playground.html",
        agents=agents,
        agent=agent,
        tenant=tenant,
        tenants=user.tenants or ["default", *directory.tenants],
        # A pack's faults may name its other tenants' agents.
        faults=faults
        if user.may("operate") and not user.tenants
        else ["An operator can see why."] * bool(faults),
        session=session or f"playground-{secrets.token_hex(6)}",
        turns=history["turns"] if isinstance(history, dict) else [],
        parked=parked,
    )
