"""What became of a delivery, for its log line, its metrics and its span."""

from dataclasses import dataclass
from typing import Self

from aw_runtime.core.state import State
from aw_runtime.core.values import loggable


@dataclass(frozen=True, slots=True)
class Report:
    """A report quotes no user."""

    outcome: str
    agent: str = ""
    """Empty unless a turn ran."""
    run_id: str = ""
    digest: str = ""
    detail: str = ""

    @classmethod
    def of(cls, outcome: str, state: State) -> Self:
        start = state.start
        return cls(
            outcome, start.spec.agent_id, start.run_id, start.digest or "", loggable(state.detail or "")
        )
