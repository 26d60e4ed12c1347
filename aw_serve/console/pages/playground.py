"""A chat with any agent. Its script uses `/v1/turns`, as a caller would."""

import secrets
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from aw_bridge.protocol.sessions import session_tag
from aw_mock.scripted import canned_agent
from aw_runtime.core.attachments import taken_by
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.team import reachable
from aw_runtime.engine.usercode import in_thread
from aw_serve.console.auth import Caller, Operator
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.pages.cards import card_of
from aw_serve.console.pages.render import render
from aw_serve.console.schemas import Id, Name
from aw_serve.console.users import User
from aw_serve.dispatch.lookups import DEFAULT_TURNS, read_history
from aw_serve.packs.folder import read_packs
from aw_serve.packs.listing import Directory
from aw_serve.queries.runs import read_run
from aw_serve.queries.status import ask_replicas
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
    return render(
        request,
        "playground.html",
        agents=agents,
        agent=agent,
        takes_files=not (spec := agents.get(agent)) or taken_by(reachable(spec, agents.get)),
        tenant=tenant,
        tenants=user.tenants or ["default", *directory.tenants],
        faults=faults if _sees_faults(user) else ["An operator can see why."] * bool(faults),
        asks_replicas=_sees_faults(user),
        session=session or f"playground-{secrets.token_hex(6)}",
        turns=await _turns(backend, session_tag(tenant, "default", session)) if session else [],
    )


@router.get("/playground/faults")
async def reload_faults(request: Request, user: Operator, backend: Connections) -> Response:
    """Ask the replicas for their packs' faults. Only a replica runs a pack's code, so the console can't find them."""
    faults: list[str] = []
    if _sees_faults(user) and not backend.nats_is_away:
        for replica in await ask_replicas(backend.settings, await backend.socket()):
            faults += [f"An edit was refused, so the last good version is served. {f}" for f in replica.packs]
            faults += [f"A pack won't load. {fault}" for fault in replica.broken]
    return render(request, "reload_faults.html", faults=dict.fromkeys(faults))


def _sees_faults(user: User) -> bool:
    """Only an operator of all tenants may see faults, since a fault can name any tenant's agents."""
    return user.may("operate") and not user.tenants


async def _turns(backend: Backend, session: str) -> list[dict[str, Any]]:
    """Return the session's turns in the order in which they were asked.

    A parked run isn't in the history yet, so it is inserted before its side turns.
    """
    try:
        history = await read_history(backend.stores, session, DEFAULT_TURNS, None)
    except Unreadable:
        history = {}
    turns: list[dict[str, Any]] = history.get("turns", []) if isinstance(history, dict) else []
    status = await session_status(backend.ledger, session)
    if status["state"] == "parked" and (run := await read_run(backend.ledger, status["run_id"])):
        card = await card_of(backend.ledger, run, DEFAULT_TURNS)
        parked = {"user": card.subject, "reply": "", "run_id": run.id, "card": card}
        turns.insert(max(0, len(turns) - len(card.meanwhile)), parked)
    return turns
