"""Turns a run's live events into the few things that a chat window draws."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aw_serve.console.streams.view import Event


@dataclass(frozen=True, slots=True)
class Began:
    run_id: str | None
    """None if the message was answered with no run of its own."""


@dataclass(frozen=True, slots=True)
class Text:
    id: str
    text: str
    is_first: bool


@dataclass(frozen=True, slots=True)
class TextEnded:
    id: str
    withdrawn: bool


@dataclass(frozen=True, slots=True)
class ToolBegan:
    call_id: str
    name: str
    args: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolEnded:
    call_id: str
    name: str
    result: Any
    error: str | None
    denied: bool = False


@dataclass(frozen=True, slots=True)
class Finished:
    output: dict[str, Any]
    park: dict[str, Any] | None
    """The response's `parked`, with its `reason` and `message`."""
    error: dict[str, Any] | None
    """Set if the turn has failed, and has nothing to say."""

    @property
    def to_confirm(self) -> dict[str, ToolBegan]:
        """The calls that the customer is asked about, each by the id under which to answer."""
        park = self.park or {}
        calls = (call for call in park.get("calls", ()) if call.get("approval", {}).get("by") == "customer")
        return {
            f"{park['id']}:{call['call_id']}": ToolBegan(call["call_id"], call["name"], call["args"])
            for call in calls
        }


Part = Began | Text | TextEnded | ToolBegan | ToolEnded | Finished


class Parts:
    """`name` begins the ids of the texts, in the place of the run's id. With `confirms`, the protocol has its own way
    to ask the customer, so such a park needs no text."""

    def __init__(self, name: str = "", *, confirms: bool = True) -> None:
        self._name, self._confirms, self._has_begun, self._texts = name, confirms, False, 0
        self._calls: dict[str, str] = {}
        """The names of the calls that have begun and not ended."""
        self._open: str | None = None
        self._last_text = ""

    def of(self, event: Event) -> Iterator[Part]:
        if not self._has_begun:
            self._has_begun, self._name = True, self._name or event.get("run_id") or uuid.uuid4().hex
            yield Began(event.get("run_id"))
        match event["type"]:
            case "model.delta":
                yield self._text(event["text"])
            case "model.started" | "model.completed":
                yield from self._end_text(withdrawn=event["type"] == "model.started")
            case "tool.started":
                self._last_text, self._calls[event["call_id"]] = "", event["name"]
                yield ToolBegan(event["call_id"], event["name"], event.get("args", {}))
            case "tool.completed":
                self._calls.pop(event["call_id"], None)
                why = "The call was denied." if "denied" in event else "The call didn't succeed."
                result, failure = event.get("result"), None if event["ok"] else why
                yield ToolEnded(
                    event["call_id"],
                    event["name"],
                    None if failure else result,
                    failure and str(result or failure),
                    "denied" in event,
                )
            case "response":
                yield from self._finish(event["body"].get("output") or {}, event["body"].get("error"))

    def _finish(self, output: dict[str, Any], error: dict[str, Any] | None) -> Iterator[Part]:
        park = (
            error
            and output.get("parked")
            and output["parked"] | {"reason": error["code"], "message": error["message"]}
        )
        end = Finished(output, park or None, None if park or output.get("reply") else error)
        asks_only_customer = self._confirms and park and len(end.to_confirm) == len(park.get("calls") or [0])
        said = "" if asks_only_customer else park["message"] if park else output.get("reply", "")
        # An answer can be whole with no `model.completed`, if the events that followed it were missed.
        yield from self._end_text(withdrawn=said != self._last_text)
        if said and said != self._last_text:  # A tool, a guardrail or a limit gave the reply.
            yield self._text(said)
            yield from self._end_text(withdrawn=False)
        for call_id, name in () if park else self._calls.items():
            yield ToolEnded(call_id, name, None, "The turn ended before the call had.")
        yield end

    def _text(self, text: str) -> Text:
        if is_first := self._open is None:
            self._texts += 1
            self._open, self._last_text = f"{self._name}-text{self._texts}", ""
        self._last_text += text
        return Text(self._open, text, is_first)

    def _end_text(self, *, withdrawn: bool) -> Iterator[TextEnded]:
        if self._open:
            yield TextEnded(self._open, withdrawn)
            self._open = None
            if withdrawn:  # The next text takes this one's id, which it will have after a reload too.
                self._texts, self._last_text = self._texts - 1, ""
