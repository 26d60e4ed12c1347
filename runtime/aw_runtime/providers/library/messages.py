"""Converts our messages to Pydantic AI's, and its responses to our answers."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pydantic_ai import messages as parts

from aw_runtime.core.briefing import last_before_briefing
from aw_runtime.core.messages import Attachment, Message, ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.values import as_text, clean
from aw_runtime.providers.files import as_prompt_text, is_text
from aw_runtime.providers.shaping import NO_TEXT

_REASONING_FIELDS = ("content", "id", "signature", "provider_name", "provider_details")
_METADATA = ("id", "provider_name", "provider_details")
_USUAL_ORDER = ("reasoning", "text", "call")


@dataclass(frozen=True, kw_only=True)
class Translator:
    system: str
    links_reasoning: bool
    """The API wants each reasoning item followed by the item that first came after it."""
    fetches_urls: bool
    """The provider fetches an attachment that is given by its URL."""
    marks_errors: bool
    """The API has a flag for a tool result that is an error."""
    marks_cache: bool
    """Caching is on, and the provider caches only up to the points that the request marks."""

    def messages(self, request: ModelRequest) -> list[parts.ModelMessage]:
        request_parts: list[parts.ModelRequestPart] = []
        if request.system_prompt:
            request_parts.append(parts.SystemPromptPart(request.system_prompt))
        messages: list[parts.ModelMessage] = []
        cached = last_before_briefing(request.messages) if self.marks_cache else None
        for message in request.messages:
            if message.role == "user":
                text = message.content if message.content.strip() else NO_TEXT
                files = [*map(self._file, message.attachments)] if message.attachments else []
                mark = [parts.CachePoint()] if message is cached else []
                request_parts.append(parts.UserPromptPart([*files, text, *mark] if files or mark else text))
            elif message.role == "tool":
                result = parts.ToolReturnPart(message.name or "", message.content, message.call_id or "")
                if message.is_error and self.marks_errors:
                    result.outcome = "failed"
                request_parts.append(result)
            else:
                if request_parts:
                    messages.append(parts.ModelRequest(request_parts))
                messages.append(parts.ModelResponse(self._answer(message), provider_name=self.system))
                request_parts = []
        return [*messages, parts.ModelRequest(request_parts)] if request_parts else messages

    def _file(self, file: Attachment) -> parts.UserContent:
        if is_text(file) or (file.url and not self.fetches_urls):
            return as_prompt_text(file)
        if file.url:
            kind = parts.ImageUrl if file.media_type.startswith("image/") else parts.DocumentUrl
            return kind(file.url, media_type=file.media_type)
        return parts.BinaryContent(file.data or b"", media_type=file.media_type)

    def _answer(self, message: Message) -> list[parts.ModelResponsePart]:
        blocks = message.reasoning or ()
        thoughts = [
            parts.ThinkingPart(**{name: block[name] for name in _REASONING_FIELDS})
            for block in blocks
            if "call_id" not in block
        ]
        calls = {
            call.id: parts.ToolCallPart(call.name, call.args, call.id) for call in message.tool_calls or ()
        }
        for block in blocks:
            if call := calls.get(block.get("call_id", "")):
                call.provider_name, call.provider_details = block["provider_name"], block["provider_details"]
        if message.parts and (answer := _in_original_order(message, thoughts, calls)):
            while self.links_reasoning and isinstance(answer[-1], parts.ThinkingPart):
                answer.pop()
            return answer
        text = [parts.TextPart(message.content)] if message.content else []
        return [*(() if self.links_reasoning else thoughts), *text, *calls.values()]


def _in_original_order(
    message: Message, thoughts: list[parts.ThinkingPart], calls: dict[str, parts.ToolCallPart]
) -> list[parts.ModelResponsePart] | None:
    """The message's parts in the order in which the model sent them. None if the message has been edited since."""
    layout = [entry for entry in message.parts or () if "kind" in entry]
    if (
        sum(entry["kind"] == "reasoning" for entry in layout) != len(thoughts)
        or sum(entry.get("length", 0) for entry in layout) != len(message.content)
        or [entry["call_id"] for entry in layout if entry["kind"] == "call"] != list(calls)
    ):
        return None
    answer: list[parts.ModelResponsePart] = []
    left, at = iter(thoughts), 0
    for entry in layout:
        metadata = {name: entry[name] for name in _METADATA if name in entry}
        if entry["kind"] == "reasoning":
            answer.append(next(left))
        elif entry["kind"] == "text":
            answer.append(parts.TextPart(message.content[at : (at := at + entry["length"])], **metadata))
        else:
            answer.append(call := calls[entry["call_id"]])
            call.id, call.provider_name = metadata.get("id"), metadata.get("provider_name")
    return answer


def answer_of(response: parts.ModelResponse) -> ModelAnswer:
    usage = response.usage
    answer = ModelAnswer(tokens_in=usage.input_tokens, tokens_out=usage.output_tokens)
    answer.tokens_cached, answer.tokens_cache_written = usage.cache_read_tokens, usage.cache_write_tokens
    reasoning: list[dict[str, Any]] = []
    layout: list[dict[str, Any]] = []
    for part in response.parts:
        metadata = {name: value for name in _METADATA if (value := getattr(part, name, None))}
        if isinstance(part, parts.ThinkingPart):
            reasoning.append({name: getattr(part, name) for name in _REASONING_FIELDS})
            layout.append({"kind": "reasoning"})
        elif isinstance(part, parts.TextPart) and part.content:
            answer.text += (text := clean(part.content))
            if not (metadata or text.strip()) and layout and layout[-1]["kind"] == "text":
                layout[-1]["length"] += len(text)  # Anthropic refuses a block that is blank.
            else:
                layout.append({"kind": "text", "length": len(text), **metadata})
        elif isinstance(part, parts.ToolCallPart):
            answer.tool_calls.append(ToolCall(part.tool_call_id, part.tool_name, as_text(part.args or "")))
            # Some providers attach their reasoning's signature to the call.
            if details := metadata.pop("provider_details", None):
                reasoning.append(
                    {
                        "call_id": part.tool_call_id,
                        "provider_name": part.provider_name,
                        "provider_details": details,
                    }
                )
            layout.append({"kind": "call", "call_id": part.tool_call_id, **metadata})
    answer.reasoning = tuple(reasoning) or None
    answer.parts = None if _is_default_layout(layout) else tuple(layout)
    _read_stop(response, answer)
    return answer


def _is_default_layout(layout: list[dict[str, Any]]) -> bool:
    """Whether the parts are in the default order and have no ids, so that the layout needn't be stored."""
    kinds = [entry["kind"] for entry in layout]
    runs = [kind for kind, _ in groupby(kinds)]
    has_ids = any("id" in entry or "provider_details" in entry for entry in layout)
    return (
        not has_ids and kinds.count("text") <= 1 and runs == [kind for kind in _USUAL_ORDER if kind in runs]
    )


def _read_stop(response: parts.ModelResponse, answer: ModelAnswer) -> None:
    details = response.provider_details or {}
    if response.finish_reason == "length":
        answer.stop = "length"
    elif response.finish_reason == "content_filter" or "refusal" in details:
        # Text that a filter cut off is dropped. Only the model's own words of refusal are kept.
        own_words = answer.text if details.get("finish_reason") == "refusal" else ""
        answer.stop, answer.text = "refusal", details.get("refusal") or own_words
