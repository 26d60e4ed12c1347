"""Shows what one of a run's model calls was given."""

from contextlib import aclosing
from typing import Any

from aw_runtime.core.events import Given
from aw_runtime.core.history import History, Transcript
from aw_runtime.core.prompts import model_calls, rebuild
from aw_serve.queries.kept import history_backwards
from aw_serve.queries.runs import Run
from aw_serve.queries.text import counted
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.stores import Stores


class NoPrompt(Exception):
    """The message says why."""


async def read_prompt(stores: Stores, run: Run, step: int | None) -> dict[str, Any]:
    """`step` counts the run's model calls from 1. None is the last."""
    calls = [*model_calls(run.events)]
    if not 1 <= (step := step or len(calls)) <= len(calls):
        raise NoPrompt(f"the run has made {counted(len(calls), 'model call')}")
    place, given = calls[step - 1]
    if not given:
        raise NoPrompt(
            "the call's prompt isn't kept: another user of the session has been forgotten,"
            " or an earlier release made the call, or a hook failed before it"
        )
    history = await _history_of(stores, tag_of(run.id), given) if given.turns else []
    return {"step": step, "steps": len(calls)} | rebuild(given, run.events[:place], history)


async def _history_of(stores: Stores, session: str, given: Given) -> History:
    turns: list[Transcript] = []
    async with aclosing(history_backwards(stores, session)) as earlier:
        async for _, turn in earlier:
            if turns or turn.run_id == given.last_turn:
                turns.append(turn)
            if len(turns) == given.turns:
                return turns[::-1]
    raise NoPrompt("some of the earlier turns that the call was given are no longer kept")
