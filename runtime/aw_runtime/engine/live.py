"""Turns a run's events and progress into live events: `{"type", "run_id", "seq", ...}`."""

from collections.abc import Callable
from typing import Any

from aw_runtime.core.batch import WITHHELD
from aw_runtime.core.events import Answered, Completed, Event, HandedOff, ToolEnded
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import State

Observer = Callable[[dict[str, Any]], None]
_ACTS = {"take_over": "person.took_over", "say": "person.said", "hand_back": "person.handed_back"}


class Live:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._seq = 0

    def open(self, state: State) -> None:
        if act := state.start.act:
            return self._emit(_ACTS[act.kind], state, by=act.by, text=state.start.text)
        for kind in ("input.message", "session.activated", "turn.started"):
            self._emit(kind, state)
        return None

    def watch(self, event: Event | Progress, state: State) -> None:
        match event:
            case Progress(type="model.delta"):
                self._emit(event.type, state, text=event.text)
            case Progress(call=call) if call:
                self._emit_call(event.type, state, call.id, args=state.pending(call.id).args)
            case Progress(type="model.started" | "model.retracted"):
                self._emit("model.started", state)
            case Answered(usage=usage):
                self._emit("model.completed", state, tokens_in=usage.tokens_in, tokens_out=usage.tokens_out)
            case Completed():
                result = {"timed_out": True} if event.timed_out else event.error or event.result
                self._emit_call("tool.completed", state, event.call_id, ok=event.error is None, result=result)
            case ToolEnded():
                self._emit_call(
                    "tool.completed", state, event.call_id, ok=event.status == "ok", result=event.result
                )
            case HandedOff():
                self._emit_call("tool.completed", state, event.call_id, ok=True, result=None)

    def close(self, state: State) -> None:
        if state.park:
            kind = "turn.parked"
        elif state.completed:
            kind = "turn.completed"
        else:
            kind = "turn.cancelled" if state.ending and state.ending.reason == "cancelled" else "turn.failed"
        self._emit(kind, state)
        self._emit("session.idled", state)

    def _emit_call(self, kind: str, state: State, call_id: str, **fields: Any) -> None:
        checked = state.pending(call_id).checked
        if fields.get("ok") and state.guards_result(checked.ends_turn):
            fields["result"] = WITHHELD
        self._emit(kind, state, name=checked.call.name, call_id=call_id, **fields)

    def _emit(self, kind: str, state: State, **fields: Any) -> None:
        self._seq += 1
        who = state.who
        if "parent_call_id" in who and not kind.startswith(("model.", "tool.")):
            who = {"agent": state.top.spec.agent_id}
        self._observer({"type": kind, "run_id": state.start.run_id, "seq": self._seq, **fields, **who})
