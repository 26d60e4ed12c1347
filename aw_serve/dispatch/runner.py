"""What a dispatch does with its session's lease: start, recover or resume a run, and commit it."""

import asyncio
from functools import partial

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.worker.delivery import Outcome, PutBack, Reply
from aw_ledger.ledger import Claim, LeaseLost, Ledger, LedgerUnavailable, Result
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.events import Recovered, Stop, Stopped
from aw_runtime.core.resume import InvalidResume, check_resume
from aw_runtime.core.state import State
from aw_runtime.engine.alarm import Alarm
from aw_runtime.engine.context import History
from aw_runtime.engine.turn import Turn, this_replica, timed_out
from aw_serve.dispatch.admission import EXPIRED, Admission
from aw_serve.dispatch.dispatch import Dispatch
from aw_serve.dispatch.execute import UNAVAILABLE, Turns
from aw_serve.dispatch.identity import new_token
from aw_serve.dispatch.responses import response_of
from aw_serve.sessions.lease import UNREADABLE, Holding
from aw_serve.sessions.renewer import Sweeper
from aw_serve.sessions.retry import Patience
from aw_serve.sessions.usage import Books

MAX_CRASHES = 5
_CRASHED = "The request kept crashing the service, so it was given up on."
_NO_JOURNAL = "blocked: this request was delivered before, and the record of what it did then is gone"


class Runner:
    def __init__(
        self,
        ledger: Ledger,
        patience: Patience,
        admission: Admission,
        sweeper: Sweeper,
        books: Books,
        turns: Turns,
    ) -> None:
        self._ledger, self._patience, self._admission = ledger, patience, admission
        self._sweeper, self._books, self._turns = sweeper, books, turns
        self._loop = asyncio.get_running_loop()

    async def serve(self, dispatch: Dispatch) -> Outcome:
        admission, wanted = self._admission, self._turns.history_wanted(dispatch)
        admission.join_line(dispatch)
        try:
            while isinstance(entered := await admission.enter(dispatch, wanted), Claim):
                holding = Holding(self._ledger, self._patience, dispatch.ticket, entered.run)
                self._sweeper.holdings.add(holding)
                try:
                    if outcome := await self._hold(dispatch, holding, entered):
                        return outcome
                except LedgerUnavailable:
                    if self._patience.waits:
                        raise
                    return await self._proceed(dispatch)
                finally:
                    self._sweeper.holdings.discard(holding)
                dispatch.ticket.token = new_token()
            return entered or await self._proceed(dispatch)
        finally:
            admission.leave_line(dispatch)

    async def _proceed(self, dispatch: Dispatch) -> Outcome:
        outcome = await self._turns.run_unrecorded(dispatch)
        if isinstance(outcome, Reply):
            self._admission.leave_later(dispatch, outcome)
        return outcome

    async def _hold(self, dispatch: Dispatch, holding: Holding, claim: Claim) -> Outcome | None:
        """None means that another dispatch's run was in the way, and is now closed."""
        run = claim.run
        crashes = dispatch.crashes = max(claim.crashes, self._admission.lost_deliveries(dispatch))
        try:
            state = await holding.load() if run.progress else None
            if run.dispatch != dispatch.ticket.dispatch and not run.park:
                await self._close_other(holding, state, "its request never came back")
                return None
            if state and not run.park:
                history = await self._history_of(holding, state)
                turn = self._turns.adopt(dispatch, holding, state)
            elif dispatch.request.operation == "aw.resume":
                return await self._resume(dispatch, holding, state, crashes)
            elif refusal := self._refuse_message(dispatch, state):
                return await self._leave(dispatch, holding, refusal)
            elif run.park:
                await self._close_other(holding, state, "a new message came")
                return None
            else:
                history = [decode_turn(stored) for stored in claim.history]
                turn = self._turns.start(dispatch, holding, run.id, first=not history)
        except Unreadable as error:
            return await self._abandon_run(dispatch, holding, str(error))
        if state or crashes:
            turn.record(Recovered(cause="crash" if crashes else "handover", replica=this_replica()))
        return await self._finish(dispatch, holding, turn, history, crashes)

    def _refuse_message(self, dispatch: Dispatch, parked: State | None) -> Reply | None:
        if parked and parked.in_doubt:
            dispatch.run_id = parked.start.run_id
            dispatch.outcome, body = response_of(parked)
            return Reply(body)
        return self._turns.refusal(dispatch, dispatch.request.target)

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
        refusal = self._turns.refusal(dispatch, state.start.spec.agent_id)
        if crashes >= MAX_CRASHES:
            refusal = dispatch.refusal("invoke_failed", _CRASHED, letter=_letter("crashed", _CRASHED, state))
        try:
            with Alarm(self._loop, dispatch.cutoff):
                if not refusal:
                    await self._turns.equip(state)
        except (Stop, TimeoutError):
            refusal = dispatch.refusal("invoke_failed", UNAVAILABLE, retryable=True)
        if refusal:
            return await self._leave(dispatch, holding, refusal)
        history = await self._history_of(holding, state)
        holding.run.dispatch, holding.run.position = dispatch.ticket.dispatch, dispatch.ticket.position
        turn = self._turns.adopt(dispatch, holding, state)
        turn.record(resumed)
        return await self._finish(dispatch, holding, turn, history, 0)

    async def _finish(
        self, dispatch: Dispatch, holding: Holding, turn: Turn, history: History, crashes: int
    ) -> Outcome:
        state, letter = turn.state, None
        holding.adopt(turn)
        if dispatch.expired:
            turn.stop(timed_out(EXPIRED))
            letter = _letter("expired", EXPIRED, state)
        elif crashes >= MAX_CRASHES:
            turn.stop(Stopped(reason="error", message=_CRASHED, detail=f"{crashes} crashes with no progress"))
            letter = _letter("crashed", _CRASHED, state)
        if crashes and self._admission.lost_deliveries(dispatch):
            turn.forbid(("write",), _NO_JOURNAL)
            if letter:
                letter.wrote = True

        live = await self._turns.run(dispatch, turn, history)
        if holding.lost:
            raise LeaseLost
        if not state.at_rest:
            await holding.flush()
            await holding.release(keep_place=True)
            return PutBack()
        dispatch.outcome, body = response_of(state)
        await self._commit(
            dispatch, holding, dispatch.result(body, final=state.final, effects=state.effects > 0)
        )
        if live:
            live.close(state)
        return Reply(body, letter=letter)

    async def _commit(self, dispatch: Dispatch, holding: Holding, result: Result) -> None:
        """If the ledger is still away at the deadline, the answer goes out and the commit follows."""
        commit = partial(self._books.commit, holding, result)
        try:
            with Alarm(self._loop, max(dispatch.delivery.deadline - 0.03, self._loop.time() + 0.05)):
                return await self._patience.insist(commit)
        except LedgerUnavailable:
            if self._patience.waits and dispatch.delivery.redeliverable:
                raise  # The replica is closing, and another will carry the run on.
        except TimeoutError:
            pass
        return self._patience.later(commit)

    async def _leave(self, dispatch: Dispatch, holding: Holding, reply: Reply) -> Reply:
        await holding.release(keep_place=True)
        await self._admission.refuse(dispatch, reply)
        return reply

    async def _close_other(self, holding: Holding, state: State | None, why: str) -> None:
        if state:
            holding.adopt(self._turns.for_closing(holding, state))
        await self._patience.insist(partial(self._books.commit, holding, holding.end_for_another(why)))

    async def _abandon_run(self, dispatch: Dispatch, holding: Holding, why: str) -> Reply:
        """The session's run or history can't be read. An unfinished run is closed, so the session can go on."""
        run, wrote = holding.run, holding.run.progress > 0
        dispatch.run_id, dispatch.detail = run.id, why
        reply = dispatch.refusal("invoke_failed", UNREADABLE, letter=Letter("unreadable", why, run.id, wrote))
        if run.park:  # A later release may be able to read it, and aw.cancel can end it.
            await self._leave(dispatch, holding, reply)
        elif run.dispatch == dispatch.ticket.dispatch:
            await self._commit(dispatch, holding, dispatch.result(reply.body, final=wrote, effects=wrote))
        else:
            await self._close_other(holding, None, why)
            await self._admission.refuse(dispatch, reply)
        return reply


def _letter(reason: str, detail: str, state: State) -> Letter:
    return Letter(reason, detail, state.start.run_id, state.writes > 0)
