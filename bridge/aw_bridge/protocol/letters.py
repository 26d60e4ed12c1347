"""Why a request becomes a dead letter."""

from dataclasses import dataclass
from typing import Literal

Reason = Literal[
    "invalid_request",
    "expired",
    "crashed",
    "unreadable",
    "agent_missing",
    "uncommitted",
    "result_refused",
    "exhausted",  # Only in letters that an earlier release stored
    "in_doubt",
    "failed",
]


@dataclass(slots=True)
class Letter:
    """What a dead letter says about its request."""

    reason: Reason
    detail: str
    run_id: str = ""
    wrote: bool = False
    """The request's run began a write, or may have."""
    session_id: str = ""
    """If empty, the request's own `session_id` is stored."""
    session: str = ""
    """The session's name in the ledger. For a completion this comes from the wait token, not `session_id`."""
    user: str = ""
    """A digest of the request's user."""
    private: bool = False
    """The run redacts, so the request must be redacted even if no agent of this replica does."""
    redacted: bool = False
    """The stored request was redacted, so it differs from what was sent."""
