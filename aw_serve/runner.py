"""What a dispatch does with its session's lease: start, recover or resume a run, and commit it."""

import asyncio
import math
import socket
from collections.abc import Callable
from functools import partial

from aw_bridge.delivery import Abandon, Letter, Outcome, PutBack, Reply
from aw_ledger.ledger import Claim, Ledger, LedgerUnavailable, Result
from aw_runtime.agent import Equipment
from aw_runtime.codec import Unreadable, decode_turn
from aw_runtime.context import History
from aw_runtime.events import Event, Progress, Recovered, Started, Stop, Stopped, ToolEnded, ToolLost
from aw_runtime.faults import loggable
from aw_runtime.live import Live
from aw_runtime.resume import NOTHING_PARKED, InvalidResume, check_resume
from aw_runtime.state import State
from aw_runtime.turn import Journal, Turn, cancelled, timed_out
from aw_serve.admission import EXPIRED, Admission
from aw_serve.books import Books
from aw_serve.catalog import Catalog
from aw_serve.dispatch import Dispatch
from aw_serve.holding import NO_LEDGER, UNREADABLE, Holding
from aw_serve.identity import new_token
from aw_serve.metrics import Metrics
from aw_serve.pack import PackUnavailable
from aw_serve.patience import Patience
from aw_serve.sweeper import Sweeper
from aw_serve.wire import response_of

MAX_CRASHES = 5
_REPLICA = socket.gethostname()
_WONT_LOAD = "The agent can't be loaded right now. Please try again later."
_CRASHED = "The request kept crashing the service, so it was given up on."
_NO_JOURNAL = "blocked: this request was delivered before, and the record of what it did then is gone"


class _Unrecorded:
    """The journal of a turn that runs while the ledger is away."""

    def append(self, event: Event) -> None:
        pass

    async def flush(self) -> None:
        pass


class Runner:
    def __init__(
        self,
        *,
        ledger: Ledger,
        patience: Patience,
        admission: Admission,
        sweeper: Sweeper,
        books: Books,
        catalog: Catalog,
        metrics: Metrics,
    ) -> None:
        self._ledger, self._patience, self._admission, self._sweeper = ledger, patience, admission, sweeper
        self._books, self._catalog, self._metrics = books, catalog, metrics
        self._clock = asyncio.get_running_loop().time
        self._running: set[Turn] = set()

    def hand_over(self) -> None:
        """Start nothing more. Each turn stops as soon as it is not in a write."""
        self._admission.close()
        for turn in self._running:
            turn.interrupt()

    async def serve(self, dispatch: Dispatch) -> Outcome:
        found = self._catalog.find(dispatch.request.tenant, dispatch.request.target)
        turns = max(1, found[1].spec.limits.max_history_turns) if found and found[1].spec else 1
        with self._admission.in_line(dispatch):
            while isinstance(entered := await self._admission.enter(dispatch, turns), Claim):
                holding = Holding(self._ledger, self._patience, dispatch.ticket, entered.run)
                self._sweeper.holdings.add(holding)
                try:
                    if outcome := await self._hold(dispatch, holding, entered):
                        return outcome
                except LedgerUnavailable:
                    if self._patience.waits:
                        raise
                    return await self._serve_unrecorded(dispatch)
                finally:
                    self._sweeper.holdings.discard(holding)
                dispatch.ticket.token = new_token()
            return entered or await self._serve_unrecorded(dispatch)

    async def _hold(self, dispatch: Dispatch, holding: Holding, claim: Claim) -> Outcome | None:
        """None means that another dispatch's run was in the way, and is now closed."""
        run, resuming = claim.run, dispatch.request.operation == "aw.resume"
        crashes = max(claim.crashes, self._admission.lost_deliveries(dispatch))
        try:
            state = await holding.load()
            if run.dispatch != dispatch.ticket.dispatch and not run.park:
                await self._close_other(holding, state, "its request never came back")
                return None
            if state and not run.park:
                history = await self._history_of(holding, state)
                turn = self._adopt(dispatch, holding, state)
                turn.record(Recovered(cause="crash" if crashes else "handover", replica=_REPLICA))
            elif resuming:
                return await self._resume(dispatch, holding, state, crashes)
            elif refusal := self._refuse_message(dispatch, state):
                return await self._leave(dispatch, holding, refusal)
            elif run.park:
                await self._close_other(holding, state, "a new message came")
                return None
            else:
                history = [decode_turn(stored) for stored in claim.history]
                turn = self._start(dispatch, holding, run.id, first=not history)
                self._books.note_run(turn.state.start)
                if crashes:
                    turn.record(Recovered(cause="crash", replica=_REPLICA))
        except Unreadable as error:
            return await self._abandon_run(dispatch, holding, str(error))
        return await self._finish(dispatch, holding, turn, history, crashes)

    def _refuse_message(self, dispatch: Dispatch, parked: State | None) -> Reply | None:
        if parked and parked.in_doubt:
            dispatch.run_id = parked.start.run_id
            dispatch.outcome, body = response_of(parked)
            return Reply(body)
        return self._refuse_agent(dispatch, dispatch.request.target)

    def _refuse_agent(self, dispatch: Dispatch, agent_id: str) -> Reply | None:
        found = self._catalog.find(dispatch.request.tenant, agent_id)
        if not found:
            return dispatch.refusal("agent_not_found", f"There is no agent called {agent_id[:128]!r}.")
        if found[0].files.faults:
            dispatch.detail = f"the pack {found[0].files.name} was refused"
            return dispatch.refusal("invoke_failed", _WONT_LOAD, retryable=True)
        return None

    def _start(self, dispatch: Dispatch, journal: Journal, run_id: str, *, first: bool) -> Turn:
        request = dispatch.request
        found = self._catalog.find(request.tenant, request.target)
        assert found and found[1].spec
        started = Started(
            run_id=run_id,
            tenant=request.tenant,
            env=request.env,
            session_id=request.session_id,
            text=request.text,
            input=request.input,
            first=first,
            spec=found[1].spec,
            digest=found[0].files.digest,
        )
        return Turn.begin(started, journal, self._watched(dispatch))

    def _adopt(self, dispatch: Dispatch, holding: Holding, state: State) -> Turn:
        self._books.note_run(state.start)
        return Turn(state, holding, self._watched(dispatch))

    def _watched(self, dispatch: Dispatch) -> list[Callable[[Event | Progress, State], None]]:
        dispatch.watchers += (self._metrics.watch, self._books.watch, partial(_note_detail, dispatch))
        return dispatch.watchers

    async def _history_of(self, holding: Holding, state: State) -> History:
        turns = max(1, state.start.spec.limits.max_history_turns)
        stored = await self._patience.insist(lambda: self._ledger.history(holding.ticket.session, turns))
        return [decode_turn(turn) for turn in stored]

    async def _resume(
        self, dispatch: Dispatch, holding: Holding, state: State | None, crashes: int
    ) -> Outcome:
        try:
            resumed = check_resume(state, dispatch.request.input)
        except InvalidResume as error:
            await holding.release(keep_place=False)
            return dispatch.refusal("invalid_resume", str(error))
        assert state
        # Whatever can be known to fail is tried first, since a resumed run's failure is final.
        refusal = self._refuse_agent(dispatch, state.start.spec.agent_id)
        if crashes >= MAX_CRASHES:
            refusal = dispatch.refusal("invoke_failed", _CRASHED, letter=_letter("crashed", _CRASHED, state))
        try:
            if not refusal:
                await asyncio.wait_for(self._equip(state), min(dispatch.cutoff - self._clock(), 1e6))
        except (Stop, TimeoutError):
            refusal = dispatch.refusal("invoke_failed", _WONT_LOAD, retryable=True)
        if refusal:
            return await self._leave(dispatch, holding, refusal)
        history = await self._history_of(holding, state)
        holding.run.dispatch, holding.run.position = dispatch.ticket.dispatch, dispatch.ticket.position
        turn = self._adopt(dispatch, holding, state)
        turn.record(resumed)
        return await self._finish(dispatch, holding, turn, history, 0)

    async def _finish(
        self, dispatch: Dispatch, holding: Holding, turn: Turn, history: History, crashes: int
    ) -> Outcome:
        state, letter = turn.state, None
        holding.turn = turn
        if dispatch.expired:
            turn.stop(timed_out(EXPIRED))
            letter = _letter("expired", EXPIRED, state)
        elif crashes >= MAX_CRASHES:
            turn.stop(Stopped(reason="error", message=_CRASHED, detail=f"{crashes} crashes with no progress"))
            letter = _letter("crashed", _CRASHED, state)
        elif holding.run.cancel:
            holding.cancel()
        if self._admission.lost_deliveries(dispatch):
            turn.forbid(("write",), _NO_JOURNAL)
            if letter:
                letter.wrote = True

        live = await self._run(dispatch, turn, history)
        if holding.lost:
            return Abandon()
        if state.phase != "ended" and not state.park:
            await holding.flush()
            await holding.release(keep_place=True)
            return PutBack()
        dispatch.outcome, body = response_of(state)
        await self._commit(dispatch, holding, dispatch.result(body, final=state.final))
        if live:
            live.close(state)
        return Reply(body, letter=letter)

    async def _serve_unrecorded(self, dispatch: Dispatch) -> Outcome:
        if dispatch.request.operation == "aw.resume":
            raise LedgerUnavailable(NOTHING_PARKED)
        if refusal := self._refuse_agent(dispatch, dispatch.request.target):
            return refusal
        turn = self._start(dispatch, _Unrecorded(), dispatch.ticket.run_id, first=True)
        turn.forbid(("idempotent", "write"), NO_LEDGER)
        live = await self._run(dispatch, turn, [])
        if turn.state.park:  # Nobody could resume it.
            turn.stop(
                Stopped(reason="error", message=_WONT_LOAD, detail="it would park, but the ledger is away")
            )
        if turn.state.phase != "ended":
            return PutBack()
        if live:
            live.close(turn.state)
        dispatch.outcome, body = response_of(turn.state)
        return Reply(body)

    async def _run(self, dispatch: Dispatch, turn: Turn, history: History) -> Live | None:
        delivery, state, live = dispatch.delivery, turn.state, None
        dispatch.agent, dispatch.run_id = state.start.spec.agent_id, state.start.run_id
        dispatch.digest = state.start.digest or ""
        if dispatch.request.stream:
            live = Live(partial(delivery.emit, delivery))
            live.open(state)
            dispatch.watchers.append(live.watch)
        if self._admission.closing:
            turn.interrupt()
        began = self._clock()
        self._metrics.queue_wait.observe(delivery.age + began - dispatch.arrived)
        self._running.add(turn)
        try:
            await turn.run(
                history, partial(self._equip, state), deadline=dispatch.cutoff, stream=live is not None
            )
        finally:
            self._running.discard(turn)
        if not delivery.redeliverable and state.phase != "ended" and not state.park:
            turn.stop(cancelled("the replica stopped, and in core mode nobody takes over"))
        self._metrics.turn_time[dispatch.agent].observe(self._clock() - began)
        return live

    async def _equip(self, state: State) -> Equipment:
        start = state.start
        cap = start.spec.limits.daily_token_cap_per_tenant
        if cap is not None and state.phase == "new" and await self._books.tokens_today(start) >= cap:
            raise Stop(
                Stopped(reason="token_budget_exceeded", message="Today's usage limit has been reached.")
            )
        found = self._catalog.find(start.tenant, start.spec.agent_id)
        try:
            if not found:
                raise PackUnavailable("its agent is gone")
            return await found[0].equip(found[1], start.spec)
        except PackUnavailable as error:
            raise Stop(
                Stopped(
                    reason="error", message=_WONT_LOAD, transient=True, detail=f"the pack won't load: {error}"
                )
            ) from None

    async def _commit(self, dispatch: Dispatch, holding: Holding, result: Result) -> None:
        """If the ledger is still away at the deadline, the answer goes out and the commit follows."""
        commit = partial(self._books.commit, holding, result)
        deadline = dispatch.delivery.deadline
        try:
            async with asyncio.timeout_at(
                None if deadline == math.inf else max(deadline - 0.03, self._clock() + 0.05)
            ):
                await self._patience.insist(commit)
        except (TimeoutError, LedgerUnavailable) as error:
            if (
                isinstance(error, LedgerUnavailable)
                and self._patience.waits
                and dispatch.delivery.redeliverable
            ):
                raise
            self._patience.later(commit)

    async def _leave(self, dispatch: Dispatch, holding: Holding, reply: Reply) -> Reply:
        await holding.release(keep_place=True)
        await self._admission.refuse(dispatch, reply)
        return reply

    async def _close_other(self, holding: Holding, state: State | None, why: str) -> None:
        holding.turn = Turn(state, holding, [self._metrics.watch]) if state else None
        result = holding.end_for_another(state, why)
        await self._patience.insist(partial(self._books.commit, holding, result))

    async def _abandon_run(self, dispatch: Dispatch, holding: Holding, why: str) -> Reply:
        """The session's run or history can't be read. The run is closed, so that the session can go on."""
        run, wrote = holding.run, holding.run.progress > 0
        dispatch.run_id, dispatch.detail = run.id, why
        reply = dispatch.refusal("invoke_failed", UNREADABLE, letter=Letter("unreadable", why, run.id, wrote))
        if run.dispatch == dispatch.ticket.dispatch and not run.park:
            await self._commit(dispatch, holding, dispatch.result(reply.body, final=wrote))
        else:
            await self._close_other(holding, None, why)
            await self._admission.refuse(dispatch, reply)
        return reply


def _letter(reason: str, detail: str, state: State) -> Letter:
    return Letter(reason, detail, state.start.run_id, state.writes > 0)


def _note_detail(dispatch: Dispatch, event: Event | Progress, _: State) -> None:
    if isinstance(event, Stopped | ToolEnded | ToolLost) and event.detail:
        dispatch.detail = loggable(event.detail)
