"""What a turn's watchers hear between its events. None of it is recorded."""

from dataclasses import dataclass
from typing import Literal

from aw_runtime.core.messages import ToolCall
from aw_runtime.core.spec import Llm


@dataclass(slots=True)
class Progress:
    type: Literal["model.started", "model.delta", "model.retracted", "summary.started", "tool.started"]
    """`model.retracted` takes back the deltas of this attempt."""
    text: str = ""
    call: ToolCall | None = None
    llm: Llm | None = None
