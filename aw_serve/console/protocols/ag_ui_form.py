"""AG-UI's events and messages."""

from collections.abc import Iterator, Sequence

from ag_ui import core as ag

from aw_runtime.core.values import as_text
from aw_serve.console.protocols.parts import Began, Finished, Part, Text, TextEnded, ToolBegan, ToolEnded

_ANSWER = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}


class Thread:
    """Keeps the messages that the client has, since only a snapshot of them all can take one back."""

    def __init__(self, thread_id: str, run_id: str, messages: Sequence[ag.Message]) -> None:
        self._thread_id, self.run_id, self.messages = thread_id, run_id, [*messages]
        self._own_run = ""

    def started(self) -> ag.BaseEvent:
        return ag.RunStartedEvent(thread_id=self._thread_id, run_id=self.run_id)

    def snapshot(self) -> ag.BaseEvent:
        return ag.MessagesSnapshotEvent(messages=[*self.messages])

    def finished(self, end: Finished | None = None) -> ag.BaseEvent:
        interrupts = [
            ag.Interrupt(
                id=id_,
                reason="tool_call",
                message=f"Confirm {call.name}?",
                tool_call_id=f"{id_.partition(':')[0].rpartition('-')[0]}-{call.call_id}",
                response_schema=_ANSWER,
            )
            for id_, call in (end.to_confirm if end else {}).items()
        ]
        outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts) if interrupts else None
        result = end.output.get("data") if end else None
        return ag.RunFinishedEvent(
            thread_id=self._thread_id, run_id=self.run_id, result=result, outcome=outcome
        )

    def events_of(self, part: Part) -> Iterator[ag.BaseEvent]:
        match part:
            case Began(run_id):
                self._own_run = run_id or ""
            case Text(id_, text, is_first):
                if is_first:
                    self.messages.append(ag.AssistantMessage(id=id_, content=""))
                    yield ag.TextMessageStartEvent(message_id=id_, role="assistant")
                self.messages[-1] = ag.AssistantMessage(id=id_, content=f"{self.messages[-1].content}{text}")
                yield ag.TextMessageContentEvent(message_id=id_, delta=text)
            case TextEnded(id_, withdrawn):
                yield ag.TextMessageEndEvent(message_id=id_)
                if withdrawn:
                    del self.messages[-1]
                    yield self.snapshot()
            case ToolBegan():
                yield from self._call(part)
            case ToolEnded(call_id, _, result, error):
                id_, content = self._id_of(call_id), as_text({"error": error} if error else result)
                self.messages.append(ag.ToolMessage(id=f"{id_}-result", tool_call_id=id_, content=content))
                yield ag.ToolCallResultEvent(
                    message_id=f"{id_}-result", tool_call_id=id_, content=content, role="tool"
                )
            case Finished():
                yield from self._end(part)

    def _call(self, call: ToolBegan) -> Iterator[ag.BaseEvent]:
        id_, arguments = self._id_of(call.call_id), as_text(call.args)
        if any(message.id == f"{id_}-call" for message in self.messages):
            return  # The client has had it, to confirm.
        made = ag.ToolCall(id=id_, function=ag.FunctionCall(name=call.name, arguments=arguments))
        self.messages.append(ag.AssistantMessage(id=f"{id_}-call", tool_calls=[made]))
        yield ag.ToolCallStartEvent(
            tool_call_id=id_, tool_call_name=call.name, parent_message_id=f"{id_}-call"
        )
        yield ag.ToolCallArgsEvent(tool_call_id=id_, delta=arguments)
        yield ag.ToolCallEndEvent(tool_call_id=id_)

    def _end(self, end: Finished) -> Iterator[ag.BaseEvent]:
        for call in end.to_confirm.values():
            yield from self._call(call)
        with_human = end.output.get("terminated_by") == "with_human"
        for name, value in (
            ("sources", end.output.get("sources")),
            ("park", end.park),
            ("with_human", with_human),
        ):
            if value:
                yield ag.CustomEvent(name=name, value=value)
        if end.error:
            yield ag.RunErrorEvent(message=end.error["message"], code=end.error["code"])
        else:
            yield self.finished(end)

    def _id_of(self, call_id: str) -> str:
        """A call's id must be unique in its thread, and a model's may not be."""
        return f"{self._own_run}-{call_id}"
