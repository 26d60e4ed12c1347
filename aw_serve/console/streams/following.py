"""Follows a run, a turn or a session, and yields batches of events. An empty batch means that nothing has happened."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from aw_bridge.protocol.responses import failure
from aw_digits import loads
from aw_ledger.run_lists import TOP, Place
from aw_serve.console import hiding
from aw_serve.console.backend import Backend
from aw_serve.console.problems import Problem, no_such_run, problem_of
from aw_serve.console.streams.feeds import STORE_FAULTS, Listener
from aw_serve.console.streams.reader import Reader, Sent
from aw_serve.console.streams.view import RunView
from aw_serve.console.users import User
from aw_serve.queries.kept import find_run, turns_of_session
from aw_serve.queries.runs import Run

KEEPALIVE_SECONDS = 10
REPLAYED_TURNS = 50
"""How many turns a session's stream begins with, if the listener has no last event."""
Batches = AsyncGenerator[list[Sent]]
Body = dict[str, Any]


class Follower:
    """The first batch comes at once, and a store's fault can be raised only before it."""

    def __init__(self, backend: Backend, user: User, session: str, last_event_id: str | None = None) -> None:
        self._backend, self._user, self._session = backend, user, session
        self._reader, self._count = Reader(last_event_id), 0

    async def run(self, run_id: str) -> Batches:
        """Ends with the response of the run's end or park, unless the listener has had it, or the stream is cut."""
        with self._backend.feeds.listen(self._session) as listener:
            await listener.feed.begin()
            async for batch in self._until_at_rest(listener, await listener.feed.load(run_id)):
                yield batch

    async def session(self) -> Batches:
        """Never ends, unless the stream is cut."""
        self._reader = Reader(self._reader.id, whole_session=True)
        with self._backend.feeds.listen(self._session) as listener:
            await listener.feed.begin()
            views = await self._earlier_runs()
            while True:
                unread = (view for view in views if view.told and not self._reader.has_had(view))
                yield [sent for view in unread for sent in self._read(view)]
                views = await listener.changes(KEEPALIVE_SECONDS)
                if self._is_cut(listener):
                    return

    async def turn(
        self, is_own: Callable[[RunView], bool], ask: Callable[[], Awaitable[Body]], *, past_parks: bool
    ) -> Batches:
        """Call `ask`, which sends a request and gives its response. `is_own` says which run is the request's.

        The response to a repeated request may be a park that is over. `past_parks` then follows the run further.
        """
        with self._backend.feeds.listen(self._session) as listener:
            answer, view = self._backend.outlasting(ask), None
            answer.add_done_callback(lambda _: listener.wake())
            yield []
            while not answer.done():
                view = next(filter(is_own, reversed(await listener.changes(KEEPALIVE_SECONDS))), view)
                yield self._read(view, before_response=True) if view else []
            body = self._body_of(answer)
            view = await self._answering_run(listener, view, body)
            if not (view and is_own(view)):
                yield [self._response(body, view)]
            elif past_parks and body.get("replayed"):
                async for batch in self._until_at_rest(listener, view):
                    yield batch
            else:
                batch = self._read(view, before_response=True)
                next(self._reader.read(view), None)  # The run's own response gives way to the request's.
                yield [*batch, self._response(body, view)]

    async def _answering_run(self, listener: Listener, heard: RunView | None, body: Body) -> RunView | None:
        """The run that the response names. It is read from the stores, unless all of it has been heard."""
        run_id = (body.get("output") or {}).get("run_id")
        if run_id and not (heard and heard.run_id == run_id and heard.response):
            with suppress(*STORE_FAULTS):
                return await listener.feed.load(run_id)
        return heard

    async def _until_at_rest(self, listener: Listener, view: RunView) -> Batches:
        while True:
            batch, at_rest = self._read(view), view.response is not None
            yield [sent for sent in batch if "body" not in sent.event or (at_rest and sent is batch[-1])]
            if at_rest:
                return
            if view.gone:
                yield [self._response(_failure(no_such_run()))]
                return
            view = next(
                (v for v in await listener.changes(KEEPALIVE_SECONDS) if v.run_id == view.run_id), view
            )
            if self._is_cut(listener):
                return

    async def _earlier_runs(self) -> list[RunView]:
        """The runs that the listener may not have had whole, in the order in which they were asked."""
        stores, began, runs = self._backend.stores, self._reader.began / 1e6, dict[str, Run]()
        before: Place | None = TOP
        while before:
            turns, before = await turns_of_session(
                stores, self._session, 5 if began and not runs else REPLAYED_TURNS, before
            )
            runs |= {turn.id: turn for turn in turns if isinstance(turn, Run)}
            if not began or (before and before.at < began):
                break
        for run_id in {*self._reader.run_ids(self._session)} - runs.keys():
            runs |= {run_id: run} if (run := await find_run(stores, run_id)) else {}
        return sorted((RunView.of(run) for run in runs.values() if run.state), key=lambda view: view.started)

    def _read(self, view: RunView, *, before_response: bool = False) -> list[Sent]:
        batch, customer = [], self._user.customer
        if customer and view.about.get("user") != customer.digest:
            return []
        for id_, event in self._reader.read(view, before_response=before_response):
            if "body" not in event:
                self._count += 1
                event = event | {"seq": self._count}
            batch.append(Sent(id_, hiding.in_event(event, view.shown) if customer else event))
        return batch

    def _response(self, body: Body, view: RunView | None = None) -> Sent:
        event = {"type": "response", "body": body}
        return Sent(
            self._reader.id,
            hiding.in_event(event, view.shown if view else ()) if self._user.customer else event,
        )

    def _is_cut(self, listener: Listener) -> bool:
        return (
            listener.cut_off or self._backend.feeds.stopping or not self._backend.users.still_has(self._user)
        )

    def _body_of(self, answer: asyncio.Future[Body]) -> Body:
        if isinstance(error := answer.exception(), Exception) and (problem := problem_of(error)):
            return _failure(problem)
        return answer.result()


def _failure(problem: Problem) -> Body:
    body: Body = loads(failure(problem.code, problem.message, retryable=problem.retryable))
    return body


async def with_an_end(batches: Batches) -> Batches:
    """Give a stream that is cut a response, for clients that would take it as complete."""
    has_ended = False
    async with aclosing(batches):
        async for batch in batches:
            has_ended = bool(batch and "body" in batch[-1].event)
            yield batch
    if not has_ended:
        yield [
            Sent(
                "",
                {"type": "response", "body": _failure(Problem(503, "The stream was cut. Pick it up again."))},
            )
        ]
