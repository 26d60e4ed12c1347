"""What the ledger remembers of a dispatch that has become a dead letter, so that its retry can't repeat a write."""

from aw_ledger.scripts import Scripts, text_of


class Letters:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts

    async def watch(self, session: str, dispatch: str) -> None:
        """For RETRY_SECONDS, remember whether the dispatch has had a final result, even once that has expired."""
        await self._scripts.run("watch", self._keys(session, dispatch))

    async def ended_at(self, session: str, dispatch: str) -> str | None:
        """The position of a watched dispatch's last final result, or "" if it has had none. None if not watched."""
        position = await self._scripts.command("GET", self._keys(session, dispatch)["letter"])
        return None if position is None else text_of(position)

    async def reopen(self, session: str, dispatch: str, position: str) -> None:
        """Let later copies of the dispatch run again, if its result was made for the message at `position`."""
        await self._scripts.run("reopen", self._keys(session, dispatch), position=position)

    def _keys(self, session: str, dispatch: str) -> dict[str, str]:
        return {kind: self._scripts.key(session, kind, dispatch) for kind in ("result", "letter")}
