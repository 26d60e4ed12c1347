"""A request that waits for its run's end: where it waits, and which of its copies are to hear an outcome."""

import json
import math
from typing import NamedTuple

from aw_bridge.protocol import requests as wire
from aw_ledger.records import CommitOptions, ReplyRoute, Stored, time_of
from aw_runtime.core.events import Requester, Started
from aw_runtime.core.parks import deadline_of
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.sessions.names import digest

Headers = list[tuple[bytes, bytes]]
_MARGIN = 0.25


class Moment(NamedTuple):
    """The same instant by both clocks."""

    now: float
    wall_now: float

    def on_the_wall(self, loop_time: float) -> float:
        return self.wall_now + loop_time - self.now


def requester_of(dispatch: Dispatch, spec: AgentSpec, moment: Moment) -> Requester:
    """The requester's deadline leaves time for a timer to end the run, and for the response to arrive."""
    request = dispatch.request
    requester = Requester(
        request.correlation_id or None, request.dispatch_id or None, people=request.asked_by
    )
    requester.waits = (request.on_park or spec.on_park) == "wait"
    if requester.waits and request.deadline_ms is not None:
        requester.deadline = moment.on_the_wall(dispatch.deadline) - min(_MARGIN, request.deadline_ms / 5000)
    return requester


def waits(start: Started) -> bool:
    return bool(start.requester and start.requester.waits)


def route_of(dispatch: Dispatch, start: Started | None, moment: Moment) -> ReplyRoute | None:
    """None if the request wants no response."""
    request = dispatch.request
    if not (subject := request.reply_to or dispatch.shared_subject):
        return None
    bounded = not request.reply_to and dispatch.deadline < math.inf
    route = {
        "subject": subject.decode("latin-1"),
        "headers": decode_headers([*request.echo, *(origin_of(start) if start else ())]),
        "until": moment.on_the_wall(dispatch.deadline) if bounded else None,
    }
    return ReplyRoute(dispatch.route_key or digest(repr(subject), 8), json.dumps(route).encode())


def first_commit_options(
    dispatch: Dispatch, state: State, moment: Moment, *, answered_early: bool
) -> CommitOptions:
    """For a run whose requester waits. A park is held back from it, unless a write is in doubt at its deadline."""
    route = route_of(dispatch, state.start, moment)
    hears_now = answered_early or (state.in_doubt and moment.wall_now >= deadline_of(state))
    if state.park and not hears_now:
        return CommitOptions(hold="held", route=route)
    return CommitOptions(
        hold="interrupted" if state.ending and state.ending.interrupted else "once", route=route
    )


def read_routes(data: bytes, wall_now: float) -> list[tuple[bytes, Headers]]:
    """The routes that may still be answered: the shared subject gets nothing after a deadline."""
    routes = [
        route for route in map(json.loads, data.splitlines()) if wall_now < (route["until"] or math.inf)
    ]
    return [(route["subject"].encode("latin-1"), encode_headers(route["headers"])) for route in routes]


def has_heard(dispatch: Dispatch, stored: Stored, route: ReplyRoute) -> bool:
    """Whether the run's one response has gone, or is to go, where this copy of its request would be answered."""
    same_route = route.key == stored.route_key
    if dispatch.position == stored.position:
        return same_route and stored.hold != "once"
    if not same_route and (dispatch.request.reply_to or dispatch.position < stored.position):
        return False
    return stored.hold == "held" or time_of(dispatch.position) < stored.at


def headers_after_park(dispatch: Dispatch, start: Started) -> Headers:
    return [*(() if dispatch.source.has_sender else ids_of(start)), *origin_of(start)]


def origin_of(start: Started) -> Headers:
    correlation_id = start.requester and start.requester.correlation_id
    return [(wire.ORIGIN, correlation_id.encode())] if correlation_id else []


def ids_of(start: Started) -> Headers:
    """The requester's ids, for an outcome that answers no request."""
    requester = start.requester or Requester()
    ids = ((wire.CORRELATION_ID, requester.correlation_id), (wire.DISPATCH_ID, requester.dispatch_id))
    return [(name, value.encode()) for name, value in ids if value]


def scope_of(tenant: str, env: str) -> Headers:
    return [(wire.TENANT, tenant.encode()), (wire.ENV, env.encode())]


def decode_headers(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode()) for name, value in headers]


def encode_headers(headers: list[tuple[str, str]]) -> Headers:
    return [(name.encode(), value.encode()) for name, value in headers]
