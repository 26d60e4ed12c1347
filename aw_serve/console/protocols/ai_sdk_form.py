"""The Vercel AI SDK's UI message stream, and its messages. The SDK has no Python package."""

from collections.abc import Iterable, Iterator
from mimetypes import guess_type
from typing import Any

from aw_serve.console.protocols.parts import Began, Finished, Part, Text, TextEnded, ToolBegan, ToolEnded

Json = dict[str, Any]
_OURS = {"providerExecuted": True}
"""The client mustn't try to run the tool."""
_FILTERED = ("guardrail_denied", "refused")


def chunks_of(part: Part) -> Iterator[Json]:
    match part:
        case Began(run_id):
            yield {"type": "start"} | ({"messageId": run_id} if run_id else {})
        case Text(id_, text, is_first):
            if is_first:
                yield {"type": "text-start", "id": id_}
            yield {"type": "text-delta", "id": id_, "delta": text}
        case TextEnded(id_, withdrawn):
            yield {"type": "text-end", "id": id_} | (
                {"providerMetadata": {"aw": {"withdrawn": True}}} if withdrawn else {}
            )
        case ToolBegan(call_id, name, args):
            yield {
                "type": "tool-input-available",
                "toolCallId": call_id,
                "toolName": name,
                "input": args,
                **_OURS,
            }
        case ToolEnded(call_id, _, result, None):
            yield {"type": "tool-output-available", "toolCallId": call_id, "output": result, **_OURS}
        case ToolEnded(call_id, denied=True):
            yield {"type": "tool-output-denied", "toolCallId": call_id}
        case ToolEnded(call_id, error=error):
            yield {"type": "tool-output-error", "toolCallId": call_id, "errorText": error, **_OURS}
        case Finished():
            yield from _last_chunks(part)


def _last_chunks(end: Finished) -> Iterator[Json]:
    for number, source in enumerate(end.output.get("sources", ()), 1):
        title, media_type = (
            source.get("heading") or source["source"],
            guess_type(source["source"])[0] or "text/plain",
        )
        yield {
            "type": "source-document",
            "sourceId": str(number),
            "mediaType": media_type,
            "title": title,
            "filename": source["source"],
        }
    for id_, call in end.to_confirm.items():
        yield from chunks_of(call)
        yield {"type": "tool-approval-request", "approvalId": id_, "toolCallId": call.call_id}
    with_human: Json | None = {} if end.output.get("terminated_by") == "with_human" else None
    others = {
        "output": end.output.get("data"),
        "park": None if end.to_confirm else end.park,
        "with-human": with_human,
    }
    for name, value in (others | {"error": end.error}).items():
        if value is not None:
            yield {"type": f"data-{name}", "data": value}
    if end.error:
        yield {"type": "error", "errorText": end.error["message"]}
    reason = "length" if end.output.get("reply_truncated") else "error" if end.error else "stop"
    yield {
        "type": "finish",
        "finishReason": "content-filter" if end.output.get("terminated_by") in _FILTERED else reason,
    }


def message_of(run_id: str, parts: Iterable[Part]) -> Json:
    """The message that the client would build from those parts' chunks."""
    built: dict[Any, Json] = {}
    for number, chunk in enumerate(chunk for part in parts for chunk in chunks_of(part)):
        match chunk["type"]:
            case "text-delta":  # A stored answer has one delta.
                built[number] = {"type": "text", "text": chunk["delta"], "state": "done"}
            case "tool-input-available":
                call = {
                    "type": f"tool-{chunk['toolName']}",
                    "toolCallId": chunk["toolCallId"],
                    "input": chunk["input"],
                }
                built[chunk["toolCallId"]] = call | {"state": "input-available", **_OURS}
            case "tool-output-available" | "tool-output-error" as kind:
                built[chunk["toolCallId"]] |= {"state": kind.removeprefix("tool-")}
                built[chunk["toolCallId"]] |= {
                    name: chunk[name] for name in ("output", "errorText") if name in chunk
                }
            case "tool-approval-request":
                built[chunk["toolCallId"]] |= {
                    "state": "approval-requested",
                    "approval": {"id": chunk["approvalId"]},
                }
            case "tool-output-denied":
                approval = {"id": chunk["toolCallId"], "approved": False}
                built[chunk["toolCallId"]] |= {"state": "output-denied", "approval": approval}
            case kind if kind.startswith(("source-", "data-")):
                built[number] = chunk
    return {"id": run_id, "role": "assistant", "parts": [*built.values()]}
