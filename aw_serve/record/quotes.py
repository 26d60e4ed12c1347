"""Takes out of a run whatever may quote the other turns of its session: summaries, and the records of prompts.

This is for a session that users share, when one of them is forgotten or asks for an export.
"""

from typing import Any

from aw_digits import dumps, loads


def event_without_quotes(event: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in event.items() if name not in ("summary", "given")}
    return kept | {"beside": event["beside"] | {"messages": []}} if event.get("beside") else kept


def journal_without_quotes(journal: bytes) -> bytes:
    return b"".join(dumps(event_without_quotes(loads(line))) + b"\n" for line in journal.splitlines())


def turn_without_quotes(turn: bytes) -> bytes:
    return dumps({name: value for name, value in loads(turn).items() if name != "summary"})
