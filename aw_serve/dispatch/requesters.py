"""A request that waits for its run's end: where it waits, and which of its copies are to hear an outcome."""

import json
import math
import time

from aw_bridge.protocol import requests as wire
from aw_ledger.records import Route, Sequel, Stored
from aw_runtime.core.events import Requester, Started
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_serve.dispatch.identity import Dispatch
from aw_serve.sessions.names import digest
from aw_serve.sessions.timers import deadline_of

Headers = list[tuple[bytes, bytes]]
_MARGIN = 0.25


def requester_of(dispatch: Dispatch, spec: AgentSpec, now: float) -> Requester:
    """`now` is loop time. The deadline leaves time for a timer to end the run, and for its response to arrive."""
    request, left = dispatch.request, dispatch.delivery.deadline - now
    requester = Requester(request.correlation_id or None, request.dispatch_id or None)
    if (request.on_park or spec.on_park) == "wait":
        requester.waits = True
        if left < math.inf:
            requester.deadline = time.time() + left - min(_MARGIN, (request.deadline_ms or 0) / 5000)
    return requester


def waits(start: Started) -> bool:
    return bool(start.requester and start.requester.waits)


def route_of(dispatch: Dispatch, start: Started | None, now: float) -> Route | None:
    """None if it wants no response."""
    request, delivery = dispatch.request, dispatch.delivery
    if not (subject := request.reply_to or delivery.shared_subject):
        return None
    bounded = not request.reply_to and delivery.deadline < math.inf
    route = {
        "subject": subject.decode("latin-1"),
        "headers": decode_headers([*request.echo, *(origin_of(start) if start else ())]),
        "until": time.time() + delivery.deadline - now if bounded else None,
    }
    return Route(dispatch.ticket("").route_key or digest(repr(subject), 8), json.dumps(route).encode())


def first_sequel(dispatch: Dispatch, state: State, now: float) -> Sequel:
    """For the first commit of a run whose requester waits. Only a write in doubt is told, once it has no time."""
    route = route_of(dispatch, state.start, now)
    told = dispatch.delivery.early or (state.in_doubt and time.time() >= deadline_of(state))
    if state.park and not told:
        return Sequel(hold="held", route=route)
    return Sequel(hold="interrupted" if state.ending and state.ending.interrupted else "once", route=route)


def read_routes(data: bytes) -> list[tuple[bytes, Headers]]:
    """Those that may still be answered: the shared subject gets nothing after a deadline."""
    routes = [
        route for route in map(json.loads, data.splitlines()) if time.time() < (route["until"] or math.inf)
    ]
    return [(route["subject"].encode("latin-1"), encode_headers(route["headers"])) for route in routes]


def has_heard(dispatch: Dispatch, stored: Stored, route: Route) -> bool:
    """Whether the run's one response has gone, or is to go, where this copy of its request would be answered."""
    position, same_route = dispatch.delivery.position, route.key == stored.route_key
    if position == stored.position:
        return same_route and stored.hold != "once"
    if not same_route and (dispatch.request.reply_to or position < stored.position):
        return False
    return stored.hold == "held" or dispatch.ticket("").sent_at < stored.at


def headers_after_park(dispatch: Dispatch, start: Started) -> Headers:
    return [*(ids_of(start) if dispatch.delivery.timer else ()), *origin_of(start)]


def origin_of(start: Started) -> Headers:
    correlation_id = start.requester and start.requester.correlation_id
    return [(wire.ORIGIN, correlation_id.encode())] if correlation_id else []


def ids_of(start: Started) -> Headers:
    """For an outcome that no request of its own caused."""
    requester = start.requester or Requester()
    ids = ((wire.CORRELATION_ID, requester.correlation_id), (wire.DISPATCH_ID, requester.dispatch_id))
    return [(name, value.encode()) for name, value in ids if value]


def scope_of(tenant: str, env: str) -> Headers:
    return [(wire.TENANT, tenant.encode()), (wire.ENV, env.encode())]


def decode_headers(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode()) for name, value in headers]


def encode_headers(headers: list[tuple[str, str]]) -> Headers:
    return [(name.encode(), value.encode()) for name, value in headers]
