"""The ledger's limits and lifetimes, which both Python and the Lua scripts go by."""

from dataclasses import dataclass

FORMAT = 3
"""The format of sessions and results."""
MAX_WAITING = 100
"""Dispatches in one session's queue."""
MAX_HISTORY = 1000
MAX_INLINE = 2**16
"""Bytes of history that come with a claim."""
MAX_SNAPSHOT = 2**20
"""Bytes of journals after which a snapshot takes no further run."""
MAX_NOTES, MAX_FACTS = 100, 500

DAY = 86_400
MAX_PASSED_SECONDS = 600
"""How long a message may be left to other replicas."""
RETRY_SECONDS = 30 * DAY
"""How long a session's forget and a dispatch's end are remembered, for the retry of a dead letter."""
FORGET_SECONDS = 1000 * DAY
"""How long a user's forget is remembered. No fact may be saved for a request that is older."""
_MAX_ASIDE_SECONDS = 595


@dataclass(frozen=True, slots=True)
class Lifetimes:
    """In seconds. `sessions` covers open and parked runs too."""

    lease: float = 15
    results: float = DAY
    sessions: float = 7 * DAY
    ended_runs: float = DAY


def lua_constants(lifetimes: Lifetimes) -> str:
    counts = {
        "FORMAT": FORMAT,
        "MAX_WAITING": MAX_WAITING,
        "MAX_HISTORY": MAX_HISTORY,
        "MAX_INLINE": MAX_INLINE,
        "MAX_SNAPSHOT": MAX_SNAPSHOT,
        "MAX_NOTES": MAX_NOTES,
        "MAX_FACTS": MAX_FACTS,
    }
    seconds = {
        "LEASE": lifetimes.lease,
        "RESULT": lifetimes.results,
        "SESSION": lifetimes.sessions,
        "KEPT": max(lifetimes.results, lifetimes.sessions, lifetimes.ended_runs),
        "ENDED_RUN": lifetimes.ended_runs,
        "MAX_PASSED": MAX_PASSED_SECONDS,
        "RETRY": RETRY_SECONDS,
        "FORGET": FORGET_SECONDS,
        "FACTS": 400 * DAY,  # From when they were last read
        "UNRECORDED": 400 * DAY,  # How long a journal waits for the record
        "RATE_WINDOW": 60,
        "MAX_ASIDE": _MAX_ASIDE_SECONDS,
        "HINT": 2 * _MAX_ASIDE_SECONDS,
        "ASIDE_GAP": 0.3,  # Between the times at which a session's requests are due
        "LAST_CALL": 0.1,  # A request that is due sooner isn't recalled, lest two replicas get it.
    }
    values = counts | {f"{name}_MS": round(value * 1000) for name, value in seconds.items()}
    return f"local {', '.join(values)} = {', '.join(map(str, values.values()))}\n"
