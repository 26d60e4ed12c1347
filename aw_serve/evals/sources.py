"""Finds the turns to replay: in Redis and the record, or in an export."""

from base64 import b64decode
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from aw_bridge.connection.errors import Unavailable
from aw_digits import dumps, loads
from aw_ledger.errors import LedgerDamaged
from aw_ledger.run_lists import TOP, Place
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.history import History, Transcript
from aw_runtime.core.messages import Attachment
from aw_serve.evals.recording import NoReplay, Recording, is_an_agents
from aw_serve.queries.kept import find_run, find_runs, history_backwards
from aw_serve.queries.runs import Run, run_in
from aw_serve.record.rows import is_found_by
from aw_serve.record.values import Search
from aw_serve.sessions.names import digest, tag_of
from aw_serve.sessions.stores import Stores

_PAGE = 200


@dataclass(frozen=True, slots=True)
class Selection:
    search: Search
    parked: bool = False
    limit: int | None = None
    """The newest so many."""
    sample: int | None = None

    def among(self, newest_first: list[str]) -> list[str]:
        """A sample is the same each time, so that two evals can be compared. Each session's runs come together."""
        return sorted(sorted(newest_first[: self.limit], key=digest)[: self.sample])


class Stored:
    """`read_object` gives the bytes of a file that is in the object store."""

    def __init__(self, stores: Stores, read_object: Callable[[Attachment], Awaitable[bytes | None]]) -> None:
        self._stores, self._read_object = stores, read_object

    async def select(self, selection: Selection) -> list[str]:
        ids: list[str] = []
        after: Place | None = TOP
        while after and not (selection.limit and len(ids) >= selection.limit):
            page, after = await find_runs(
                self._stores, selection.search, "parked" if selection.parked else None, _PAGE, after
            )
            ids += [run.id for run in page if run.phase != "running" and is_an_agents(run)]
        return selection.among([*dict.fromkeys(ids)])

    async def recordings(self, run_ids: Iterable[str]) -> AsyncIterator[Recording]:
        for session, ids in groupby(run_ids, tag_of):
            history = await read_history(self._stores, session)
            for run_id in ids:
                recording = Recording(await find_run(self._stores, run_id) or Run(run_id, "ended"), history)
                with suppress(NoReplay, Unavailable):  # The replay says what is missing.
                    for file in recording.attachments():
                        if (data := await self._read(session, file)) is not None:
                            recording.files[file.digest or ""] = data
                yield recording

    async def _read(self, session: str, file: Attachment) -> bytes | None:
        if file.object:
            return await self._read_object(file)
        return await self._stores.ledger.attachment(session, file.digest or "", file.size)


async def read_history(stores: Stores, session: str) -> History:
    """As far back as it can be read."""
    turns = []
    with suppress(Unreadable, LedgerDamaged):
        async for _, turn in history_backwards(stores, session):
            turns.append(turn)
    return turns[::-1]


class Exported:
    """What `aw-serve export` printed. The file may have several exports, one after another. Raises ValueError."""

    def __init__(self, path: Path) -> None:
        self._runs: dict[str, Run] = {}
        self._earlier = defaultdict[str, dict[str, Transcript]](dict)
        """Each session's turns that have no journal, by their lines, since a session may be in the file twice."""
        self._files: dict[str, bytes] = {}
        for number, line in enumerate(_lines_of(path), 1):
            try:
                match loads(line) if line.strip() else {"kind": "blank"}:
                    case {"kind": "turn", "session_digest": str(session), "history": turn}:
                        self._earlier[session][line.strip()] = decode_turn(dumps(turn))
                    case {"kind": "run", "run_id": str(run_id), "events": list(events)}:
                        self._runs[run_id] = run_in(run_id, b"\n".join(map(dumps, events)))
                    case {"kind": "attachment", "digest": str(name), "data": str(data)}:
                        self._files[name] = b64decode(data)
                    case {"kind": str()}:
                        pass
                    case _:
                        raise ValueError
            except (ValueError, Unreadable):
                raise ValueError(
                    f"{path}: line {number} isn't a line that `aw-serve export` printed"
                ) from None

    async def select(self, selection: Selection) -> list[str]:
        search = replace(selection.search, ended=False) if selection.parked else selection.search
        newest_first = sorted(self._runs.values(), key=lambda run: -(run.started or 0))
        found = (run for run in newest_first if not run.state or is_found_by(search, run.events, run.state))
        return selection.among([run.id for run in found if is_an_agents(run)])

    async def recordings(self, run_ids: Iterable[str]) -> AsyncIterator[Recording]:
        ended = defaultdict[str, list[Transcript]](list)
        states = (
            run.state for run in self._runs.values() if run.state and run.state.final and not run.state.park
        )
        for state in sorted(states, key=lambda state: state.last_at):
            ended[tag_of(state.start.run_id)].append(state.transcript)
        for run_id in run_ids:
            history = [*self._earlier[tag_of(run_id)].values(), *ended[tag_of(run_id)]]
            yield Recording(self._runs[run_id], history, self._files)


def _lines_of(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeError:
        raise ValueError(f"{path}: it is not UTF-8; save it as UTF-8") from None
