"""Records what a model call was given, and rebuilds it from the journal and the history.

A record has slices of `_known_messages`. So to change what that function returns takes a new FORMAT.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from aw_runtime.core.attachments import shown_to
from aw_runtime.core.briefing import briefing
from aw_runtime.core.events import Answered, Event, Given, Span, Stopped
from aw_runtime.core.fold import fold
from aw_runtime.core.history import History, Window, since_summary
from aw_runtime.core.messages import Message, ModelRequest, ToolSchema
from aw_runtime.core.state import State
from aw_runtime.core.values import clean, salvage


def own_messages(state: State) -> list[Message]:
    """The messages of this turn or task, which follow the history in a request."""
    messages = state.messages
    if state.callers and state.start.attachments and shown_to(state):  # The user's files go with the task.
        messages = [replace(messages[0], attachments=state.start.attachments), *messages[1:]]
    messages = briefing(state.retrieved) + messages if state.retrieved else messages
    beside = None if state.callers else state.start.beside
    return [*beside.messages, *messages] if beside else messages


def _known_messages(state: State, history: History) -> list[Message | dict[str, Any]]:
    earlier = Window(since_summary(history, state.summary).summary, history).messages
    return [*earlier, *own_messages(state), *state.made_messages]


def given_to(request: ModelRequest, offered: Sequence[ToolSchema], state: State, history: History) -> Given:
    """The record of a request as the hooks left it."""
    history = () if state.callers else history
    prompt, offered = request.system_prompt, tuple(offered)
    return Given(
        turns=len(history),
        last_turn=history[-1].run_id if history else None,
        messages=_as_slices(request.messages, _known_messages(state, history)),
        system_prompt=None if prompt == state.spec.system_prompt else clean(prompt),
        offered=None if offered == state.offered else offered,
        tools=None if tuple(request.tools) == offered else _as_slices(request.tools, offered),
    )


def model_calls(events: Sequence[Event]) -> Iterator[tuple[int, Given | None]]:
    """Each model call's place in the journal, with its record. A run from before format 8 has no such records."""
    for place, event in enumerate(events):
        if isinstance(event, Answered | Stopped) and event.usage:
            yield place, event.given


def rebuild(given: Given, before: Sequence[Event], history: History) -> dict[str, Any]:
    """What a model call was given, as JSON. `before` has the events up to the call, and `history` its turns."""
    state = fold(before)
    offered = state.offered if given.offered is None else given.offered
    return {
        "system_prompt": state.spec.system_prompt if given.system_prompt is None else given.system_prompt,
        "messages": _from_slices(given.messages, _known_messages(state, history)),
        "tools": _from_slices([(0, len(offered))] if given.tools is None else given.tools, offered),
    }


def _as_slices(items: Sequence[Any], known: Sequence[Any]) -> tuple[Span | dict[str, Any], ...]:
    parts: list[Span | dict[str, Any]] = []
    for item in items:
        if parts and isinstance(last := parts[-1], tuple) and item in known[last[1] : last[1] + 1]:
            parts[-1] = last[0], last[1] + 1
        elif item in known or (item := _as_json(item)) in known:
            parts.append((place := known.index(item), place + 1))
        else:
            parts.append(item)
    return tuple(parts)


def _from_slices(parts: Sequence[Span | dict[str, Any]], known: Sequence[Any]) -> list[dict[str, Any]]:
    slices = ([part] if isinstance(part, dict) else known[part[0] : part[1]] for part in parts)
    return [_as_json(item) for items in slices for item in items]


def _as_json(item: Message | ToolSchema | dict[str, Any]) -> dict[str, Any]:
    if isinstance(item, Message) and item.attachments:
        item = replace(item, attachments=tuple(replace(file, data=None) for file in item.attachments))
    return {name: value for name, value in salvage(item).items() if value is not None}
