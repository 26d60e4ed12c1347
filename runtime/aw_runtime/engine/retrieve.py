"""Searches for what the model is shown beside the user's message. Whatever goes wrong, the turn goes on."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace

from aw_runtime.core.events import Retrieved
from aw_runtime.core.history import History
from aw_runtime.core.messages import Message
from aw_runtime.core.state import State
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import describe
from aw_runtime.engine.parts import Query
from aw_runtime.engine.redaction import redact_detail
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.timeouts import Timeout

FACTS_SHOWN = 5
_LONGEST_QUERY, _LONGEST_EARLIER, _EARLIER_TURNS = 2000, 500, 5


def query_of(state: State, history: History) -> Query:
    """The query for a turn. "And for Spain?" needs earlier messages, and "How much is it?" needs the last reply."""
    count = 0 if state.callers else min(_EARLIER_TURNS, state.start.spec.limits.max_history_turns)
    turns: list[Sequence[Message]] = [turn for turn in history[-count:] if count and not turn.refused]
    if count and state.start.beside:
        turns.append(state.start.beside.messages)
    earlier = [turn[0].content for turn in reversed(turns) if turn]
    if turns and turns[-1] and turns[-1][-1].role == "assistant":
        earlier.insert(1, turns[-1][-1].content)
    texts = (text[:_LONGEST_EARLIER] for text in earlier if text.strip())
    return Query(state.message[:_LONGEST_QUERY], tuple(texts))


async def retrieve(state: State, history: History, resources: Resources, ends: float) -> Retrieved:
    """Search the facts and the passages, until `ends` in loop time at the latest."""
    event, began, loop = Retrieved(), time.monotonic(), asyncio.get_running_loop()
    spec, toolkit, query = state.spec, resources.toolkit, query_of(state, history)
    failures: list[str] = []

    async def find_facts() -> None:
        if toolkit.best_facts and resources.memory:
            facts = await toolkit.best_facts(resources.memory, query, FACTS_SHOWN)
            texts = [fact.text for fact in facts]
            event.facts = tuple(await toolkit.redactor.redact(texts) if toolkit.redactor else texts)
            event.saved = tuple(fact.saved for fact in facts)

    async def find_passages() -> None:
        if not (toolkit.knowledge and spec.knowledge and spec.knowledge.top_k and query.message.strip()):
            return
        context = tool_context(state, resources.deps)
        passages, failure = await toolkit.knowledge.search(query, spec.knowledge.top_k, context)
        failures.extend(filter(None, [failure]))
        if toolkit.redactor and toolkit.knowledge.by_tool:
            masked = await toolkit.redactor.redact([[p.source, p.text, p.heading] for p in passages])
            passages = [
                replace(p, source=m[0], text=m[1], heading=m[2])
                for p, m in zip(passages, masked, strict=True)
            ]
        limit = spec.limits.max_tool_output_chars
        event.passages = tuple(replace(passage, text=passage.text[:limit]) for passage in passages)

    async def attempt(what: str, search: Awaitable[None]) -> None:
        try:
            async with Timeout(min(ends, loop.time() + spec.limits.tool_timeout)) as timer:
                await search
        except Exception as error:
            failures.append(
                f"the search for {what} " + ("timed out" if timer.expired else f"failed, {describe(error)}")
            )

    await attempt("facts", find_facts())
    await attempt("passages", find_passages())
    if detail := "; ".join(failures):
        event.detail = await redact_detail(detail, toolkit.redactor) if toolkit.redactor else detail
    event.duration_ms = int((time.monotonic() - began) * 1000)
    return event
