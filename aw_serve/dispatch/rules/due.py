"""When a request that is set aside comes back unasked. That matters if its hint is lost, and for its deadline."""

from aw_ledger.records import Aside
from aw_serve.dispatch.rules.identity import Dispatch

SECONDS_FOR_EACH_AHEAD = 0.02
"""However long a backlog stands, about 50 of its requests come back each second."""
LONGEST = 560
_SHORTEST = 0.15
_LAST_STRETCH = 5


def latest_return(dispatch: Dispatch, now: float) -> float:
    """In how many seconds the request must be back, to be answered `timeout` in time."""
    return dispatch.cutoff - now - min(0.5, (dispatch.request.deadline_ms or 0) / 10_000)


def has_time(dispatch: Dispatch, now: float) -> bool:
    """Whether the request's deadline lets it go back to the stream."""
    return latest_return(dispatch, now) > _SHORTEST


def aside_for(
    dispatch: Dispatch, reference: str, now: float, ack_wait: float, *, ahead: int, paid: bool
) -> Aside:
    """About `ahead` requests will be recalled before this one. If `paid`, it has been counted against its rate."""
    latest = latest_return(dispatch, now)
    # Redeliveries go ahead of new messages, so they mustn't come all at once. A session's requests keep together.
    spread = 0.6 + 0.4 * int(dispatch.session[:4], 16) / 0xFFFF
    waited = now - dispatch.stored_at if dispatch.fence > 1 else 0
    seconds = max(ack_wait, min(max(ahead * SECONDS_FOR_EACH_AHEAD, 4 * waited * spread), LONGEST * spread))
    if latest > _LAST_STRETCH:  # Should its hint be lost, the request is still to have time to run.
        seconds = min(seconds, latest * 0.7 * spread)
    return Aside(
        reference,
        min(seconds, latest),
        latest,
        "resume" if dispatch.resumes else "exempt" if paid else "turn",
    )
