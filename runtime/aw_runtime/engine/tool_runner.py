"""Runs the tool calls that the planner names, and stores the journal around them."""

import asyncio
import math

from aw_runtime.core.events import Intended, ToolEnded, ToolLost, Withdrawn
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import PendingCall
from aw_runtime.engine.clock import TurnClock
from aw_runtime.engine.recorder import Recorder, this_replica
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tool_step import call_tool, check_write, fingerprint_of, refusal
from aw_runtime.engine.tools import Tool


class ToolRunner:
    def __init__(self, recorder: Recorder, clock: TurnClock) -> None:
        self._recorder, self._state, self._clock = recorder, recorder.state, clock
        self.writing = False
        """A write is running, and only its own timeout may stop it."""

    async def run(self, calls: list[PendingCall], resources: Resources) -> None:
        """Run some reads together, or one call that has an effect."""
        if calls[0].checked.effect == "read":
            await self._read(calls, resources)
        else:
            await self._change(calls[0], resources)

    async def _read(self, calls: list[PendingCall], resources: Resources) -> None:
        recorder, allowed = self._recorder, []
        await recorder.flush()
        for pending in calls:
            recorder.notify(Progress("tool.started", call=pending.checked.call))
            if pending.checked.transfers and (reason := recorder.forbidden.get("idempotent")):
                recorder.record(ToolEnded(call_id=pending.checked.call.id, status="blocked", result=reason))
            elif refused := refusal(pending, resources):
                recorder.record(refused)
            else:
                allowed.append(pending.checked)
        if len(allowed) == 1:
            # A lone read runs in the turn's own task, so that time for which it blocks counts as the turn's.
            recorder.record(await call_tool(allowed[0], self._state, resources))
            await recorder.flush()
            return
        running = [asyncio.create_task(call_tool(checked, self._state, resources)) for checked in allowed]
        try:
            while running:
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in running if task.done()]:
                    running.remove(task)
                    recorder.record(task.result())
                await recorder.flush()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _change(self, pending: PendingCall, resources: Resources) -> None:
        """Call a tool that has an effect, but only once the journal says that it may have had it."""
        recorder, checked, call_id = self._recorder, pending.checked, pending.checked.call.id
        if reason := recorder.forbidden.get(checked.effect):
            return recorder.record(ToolEnded(call_id=call_id, status="blocked", result=reason))
        if refused := refusal(pending, resources):
            return recorder.record(refused)
        if not await self._intend(pending, resources.toolkit.tools[checked.call.name]):
            return None
        recorder.notify(Progress("tool.started", call=checked.call))
        self.writing = checked.effect == "write"
        if self.writing:
            self._clock.stop_at(math.inf)  # Cutting a write short would leave it in doubt.
        try:
            recorder.record(await call_tool(checked, self._state, resources))
        except asyncio.CancelledError:
            if self.writing:
                recorder.record(ToolLost(call_id=call_id, detail="the turn's task was cancelled"))
            raise
        finally:
            self.writing = False
        if not self._clock.is_up:
            await recorder.flush()
        return None

    async def check(self, pending: PendingCall, resources: Resources) -> None:
        """Find out whether a write has happened. As with the write, only the tool's own timeout stops that."""
        self.writing = True
        self._clock.stop_at(math.inf)
        try:
            self._recorder.record(await check_write(pending.checked, self._state, resources))
        finally:
            self.writing = False
            self._clock.give_back(0)

    async def _intend(self, pending: PendingCall, tool: Tool) -> bool:
        """Store the intent to make a call, and return whether the call may be made now."""
        recorder, call = self._recorder, pending.checked.call
        first, allowed = not pending.intended, False
        if first:
            intent = Intended(call_id=call.id, replica=this_replica(), key=idempotency_key(self._state, call))
            if tool.effect == "idempotent":
                intent.idempotent, intent.fingerprint = True, fingerprint_of(pending.checked, tool)
                intent.key = self._state.unsettled.get(intent.fingerprint or "", intent.key)
            recorder.record(intent)
        try:
            await recorder.flush()
            allowed = not self._clock.is_up and pending.checked.effect not in recorder.forbidden
        finally:
            if first and not allowed:
                recorder.record(Withdrawn(call_id=call.id))
        return allowed
