"""A chat with any agent. Its script uses `/v1/turns` and `/v1/conversation/events`, as a caller's would."""

import secrets
from contextlib import suppress
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from aw_bridge.protocol.sessions import session_tag
from aw_runtime.core.attachments import taken_by
from aw_runtime.core.team import reachable
from aw_serve.console.agents import agents_in, read_directory
from aw_serve.console.auth import Caller
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.pages.render import render
from aw_serve.console.pages.transcript import PAGE, Transcript, Turns, read_transcript
from aw_serve.console.schemas import Id, Name
from aw_serve.console.users import User
from aw_serve.packs.listing import Directory
from aw_serve.queries.kept import find_sessions
from aw_serve.queries.runs import Filter, list_runs
from aw_serve.queries.status import ask_replicas
from aw_serve.record.values import RecordUnavailable, Search

router = APIRouter()
_LISTED = 20


class Listed(NamedTuple):
    title: str
    agent: str


@router.get("/playground")
async def playground(
    request: Request,
    user: Caller,
    backend: Connections,
    agent: str = "",
    tenant: Name | None = None,
    env: Name = "default",
    session: Id | None = None,
    turns: Turns = PAGE,
) -> Response:
    user.check_tenant(tenant := tenant or next(iter(user.tenants), "default"))
    directory = await read_directory(backend.settings)
    agents = agents_in(directory, backend.settings, tenant)
    tag = session and session_tag(tenant, env, session)
    transcript = await read_transcript(backend, user, tag, turns) if tag else Transcript([], False)
    agent = agent or transcript.agent or next(iter(agents), "")
    listed = await _conversations(backend, tenant, env)
    if (
        session
        and session not in listed
        and transcript.turns
        and (items := transcript.turns[0].shown["items"])
    ):
        listed = {session: Listed(items[0].get("text", ""), agent)} | listed
    return render(
        request,
        "playground.html",
        404 if agent and agent not in agents and not transcript.turns else 200,
        agents=agents,
        agent=agent,
        takes_files=not (spec := agents.get(agent)) or taken_by(reachable(spec, agents.get)),
        tenant=tenant,
        env=env,
        tenants=user.tenants or ["default", *directory.tenants],
        faults=_faults_in_files(user, directory, tenant, agent),
        session=session or f"playground-{secrets.token_hex(6)}",
        transcript=transcript,
        turns=turns,
        listed=listed,
    )


@router.get("/playground/faults")
async def faults(
    request: Request, user: Caller, backend: Connections, agent: str = "", tenant: Name | None = None
) -> Response:
    """Only a replica runs a pack's code, so the replicas are asked too. This is a 503 while Redis is away."""
    user.check_tenant(tenant := tenant or next(iter(user.tenants), "default"))
    await backend.ledger.health.ping()
    found: dict[str, str] = {}
    if _sees_faults(user) and not backend.nats_is_away:
        for replica in await ask_replicas(backend.settings, await backend.socket()):
            found |= dict.fromkeys(replica.broken, "A pack won't load.")
            found |= dict.fromkeys(replica.packs, "An edit was refused, so the last good version is served.")
    in_files = _faults_in_files(user, await read_directory(backend.settings), tenant, agent)
    found |= {fault: lead for fault, lead in in_files.items() if not any(fault in other for other in found)}
    return render(request, "faults.html", faults=found)


def _faults_in_files(user: User, directory: Directory, tenant: str, agent: str) -> dict[str, str]:
    """Each fault, and the words that lead into it."""
    faults = found[0].faults if (found := directory.find(tenant, agent)) else []
    return dict.fromkeys(
        faults if _sees_faults(user) else ["An operator can see why."] * bool(faults), "Its pack has a fault."
    )


def _sees_faults(user: User) -> bool:
    """Only an operator of all tenants may see faults, since a fault can name any tenant's agents."""
    return user.may("operate") and not user.tenants


async def _conversations(backend: Backend, tenant: str, env: str) -> dict[str, Listed]:
    """The latest ones, by session id. Redis has those that the record has yet to hear of."""
    runs, _ = await list_runs(backend.ledger, Filter([tenant], env=env), 2 * _LISTED)
    listed = {
        run.state.start.session_id: Listed(run.state.start.text, run.agent)
        for run in runs
        if run.state and not run.state.start.act
    }
    if backend.stores.record:
        with suppress(RecordUnavailable):
            for kept in (await find_sessions(backend.stores, Search(tenants=[tenant], env=env), _LISTED))[0]:
                listed[kept["session"]] = Listed(kept["title"], kept["agent"])
    return dict([*listed.items()][:_LISTED])
