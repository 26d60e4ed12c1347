"""Each session's outbox, and the requesters that wait for its open run to end. See `lua/lib/notices.lua`."""

from collections.abc import Sequence
from typing import Any

from aw_ledger.packing import expand
from aw_ledger.records import Notice, ReplyRoute
from aw_ledger.scripts import Fields, Scripts, fields_of, text_of


class Notices:
    """All of these wait until Redis has replicated them."""

    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts

    async def claim(self, session: str, token: str) -> list[Notice]:
        """The session's notices. Each becomes the token's for a lease, unless another replica has claimed it."""
        healthy = self._scripts.healthy_ms(self._scripts.key(session))
        answer = await self._run("claim_notices", session, {}, token=token, redis_healthy_ms=healthy)
        found = sorted(map(fields_of, answer["notices"]), key=lambda notice: notice["id"])
        return [
            Notice(text_of(n["id"]), n["data"], expand(n.get("outcome", b"")), "ours" in n) for n in found
        ]

    async def clear(self, session: str, ids: Sequence[str]) -> None:
        await self._run("clear_notices", session, {}, ids=ids)

    async def await_end(self, session: str, dispatch: str, route: ReplyRoute) -> bytes | None:
        """Have a duplicate answered when its run ends. If it can't be, returns the body to answer it with now."""
        keys = {"result": self._scripts.key(session, "result", dispatch)}
        answer = await self._run(
            "await_end", session, keys, dispatch=dispatch, route_key=route.key, route=route.data
        )
        return expand(answer["body"]) if "body" in answer else None

    async def owe_response(
        self, session: str, run_id: str, body: bytes, *, heard: str | None = None, token: str | None = None
    ) -> None:
        """Owe the run's requester this response, if it is still waiting, and leave the run as it is.

        The route with the key `heard` has had its response. Raises LeaseLost if a `token` isn't the last holder's.
        """
        await self._run("owe_response", session, {}, run_id=run_id, body=body, heard=heard, token=token)

    async def _run(self, script: str, session: str, keys: dict[str, str], **args: Any) -> Fields:
        keys = {"session": self._scripts.key(session)} | keys
        return await self._scripts.run(script, keys, self._scripts.traffic(replicate=True), **args)
