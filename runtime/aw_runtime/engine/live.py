"""Turns a run's events and progress into live events: `{"type", "run_id", "seq", ...}`."""

from collections.abc import Callable
from typing import Any

from aw_runtime.core.events import Answered, Completed, Event, HandedOff, ToolEnded
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import State

Observer = Callable[[dict[str, Any]], None]


class Live:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._seq = 0

    def open(self, state: State) -> None:
        for kind in ("input.message", "session.activated", "turn.started"):
            self._emit(kind, state)

    def watch(self, event: Event | Progress, state: State) -> None:
        match event:
            case Progress(type="model.delta"):
                self._emit(event.type, state, text=event.text)
            case Progress(call=call) if call:
                self._emit(event.type, state, name=call.name, call_id=call.id)
            case Progress(type="model.started" | "model.retracted"):
                self._emit("model.started", state)
            case Answered(usage=usage):
                self._emit("model.completed", state, tokens_in=usage.tokens_in, tokens_out=usage.tokens_out)
            case Completed():
                name = state.pending(event.call_id).checked.call.name
                self._emit("tool.completed", state, name=name, call_id=event.call_id, ok=event.error is None)
            case ToolEnded() | HandedOff():
                name = state.pending(event.call_id).checked.call.name
                ok = isinstance(event, HandedOff) or event.status == "ok"
                self._emit("tool.completed", state, name=name, call_id=event.call_id, ok=ok)

    def close(self, state: State) -> None:
        if state.park:
            kind = "turn.parked"
        elif state.completed:
            kind = "turn.completed"
        else:
            kind = "turn.cancelled" if state.ending and state.ending.reason == "cancelled" else "turn.failed"
        self._emit(kind, state)
        self._emit("session.idled", state)

    def _emit(self, kind: str, state: State, **fields: Any) -> None:
        self._seq += 1
        who = state.who
        if "parent_call_id" in who and not kind.startswith(("model.", "tool.")):
            who = {"agent": state.top.spec.agent_id}
        self._observer({"type": kind, "run_id": state.start.run_id, "seq": self._seq, **fields, **who})
