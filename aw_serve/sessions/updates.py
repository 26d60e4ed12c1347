"""Turns a snapshot of a session into an update for the record."""

from collections import Counter
from collections.abc import Iterator

import structlog

from aw_ledger.errors import LaterFormat
from aw_ledger.unrecorded import OwedRun, Snapshot
from aw_ledger.users import owner_of
from aw_runtime.core.codec import LaterRecord, Unreadable, decode_run, decode_turn
from aw_runtime.core.events import Event
from aw_runtime.core.state import State
from aw_serve.record.rows import row_of
from aw_serve.record.values import Lasting, Memory, SessionUpdate, Turn
from aw_serve.sessions.journal import lasting_dispatch, turn_of
from aw_serve.sessions.names import digest

log = structlog.get_logger()


def update_for(snapshot: Snapshot) -> tuple[SessionUpdate, set[str]]:
    """Also returns the owners of the facts that its runs may have changed. Raises LaterFormat."""
    update, owners = SessionUpdate(snapshot.session, snapshot.forgotten), set()
    try:
        for owed in snapshot.runs:
            if owed.lasting:
                update.lasting.append(Lasting(owed.lasting, owed.id, owed.committed_at / 1e6))
            if state := _add_run(update, owed):
                has_memory = any(holder.spec.memory for holder in state.everyone) or state.tasks
                user = state.start.user
                owners |= {owner_of(user) if user else snapshot.session} if has_memory else set()
        update.history += _earlier_turns(snapshot)
    except LaterRecord as error:
        raise LaterFormat(str(error)) from None
    if snapshot.notes:
        update.memories.append(Memory(snapshot.session, "notes", snapshot.at, snapshot.notes))
    return update, owners


def _add_run(update: SessionUpdate, owed: OwedRun) -> State | None:
    if not (read := _read(owed.id, owed.journal)) or not read[1].at_rest:
        return None
    events, state = read
    # What has no position of its own is from after the forget that the ledger knows of.
    position = owed.position or max(update.forgotten, f"{int(state.start.at * 1e9):019}")
    update.runs.append(row_of(update.session, position, owed.journal, events, state))
    if owed.mark and (turn := turn_of(state)):
        update.turns.append(Turn(owed.id, owed.committed_at or int(state.last_at * 1e6), position, turn))
    if not owed.committed_at and (dispatch := lasting_dispatch(state)):
        update.lasting.append(Lasting(dispatch, owed.id, state.last_at))
    return state


def _read(run_id: str, journal: bytes) -> tuple[list[Event], State] | None:
    try:
        return decode_run(journal) if journal else None
    except LaterRecord:
        raise
    except Unreadable as error:
        log.error("a damaged run is left out of the record", run_id=run_id, error=str(error))
        return None


def _earlier_turns(snapshot: Snapshot) -> Iterator[Turn]:
    """The turns from before there was a record. Their times are unknown, so they go just before the others."""
    commits = {run.id: run.committed_at or snapshot.at for run in snapshot.runs if run.mark}
    at, seen = min([snapshot.at, *commits.values()]) - len(snapshot.history), Counter[str]()
    for number, stored in enumerate(snapshot.history):
        try:
            id_ = decode_turn(stored).run_id
        except LaterRecord:
            raise
        except Unreadable:
            continue
        if not id_:  # The earliest formats don't name the run.
            seen[text := digest(stored.decode())] += 1
            id_ = f"{text}-{seen[text]}"
        if id_ not in commits:
            yield Turn(id_, at + number, snapshot.forgotten, stored)
