"""When a request that is set aside comes back unasked. It matters if its hint is lost, or for its deadline."""

from functools import partial

from aw_bridge.worker.aside import reference_to
from aw_ledger.records import Aside
from aw_serve.dispatch.identity import Dispatch

SECONDS_FOR_EACH_AHEAD = 0.02
"""So however long a backlog stands, about 50 a second come back."""
LONGEST = 560
_SHORTEST = 0.15
_LAST_STRETCH = 5


def latest_return(dispatch: Dispatch, now: float) -> float:
    """Seconds from now. It leaves time to answer `timeout`."""
    return dispatch.cutoff - now - min(0.5, (dispatch.request.deadline_ms or 0) / 10_000)


def has_time(dispatch: Dispatch, now: float) -> bool:
    return latest_return(dispatch, now) > _SHORTEST


def aside_for(dispatch: Dispatch, now: float, ahead: int, ack_wait: float, *, paid: bool) -> Aside:
    """`ahead` is about how many will be recalled before it."""
    delivery, latest = dispatch.delivery, latest_return(dispatch, now)
    # Redeliveries go ahead of new messages, so they mustn't come all at once. A session's keep together.
    spread = 0.6 + 0.4 * int(dispatch.session[:4], 16) / 0xFFFF
    waited = delivery.age + now - dispatch.arrived if delivery.count > 1 else 0
    seconds = max(ack_wait, min(max(ahead * SECONDS_FOR_EACH_AHEAD, 4 * waited * spread), LONGEST * spread))
    if latest > _LAST_STRETCH:  # With no hint, it is still to have time to run.
        seconds = min(seconds, latest * 0.7 * spread)
    aside = partial(Aside, reference_to(delivery), min(seconds, latest), latest)
    return aside("resume" if dispatch.resumes else "exempt" if paid else "turn")
