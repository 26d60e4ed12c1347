"""Parses a Chat Completions response. A whole response is read as a stream of one chunk, so both give one result."""

import json
import math
import re
from typing import Any

from aw_runtime.core.messages import ModelAnswer, ModelError, ToolCall
from aw_runtime.engine.calls import CALL_ID
from aw_runtime.providers.chat import thinking
from aw_runtime.providers.chat.calls import PartialCall, add_delta, read_delta, without_repeats
from aw_runtime.providers.digits import ARGUMENTS, quote_objects
from aw_runtime.providers.errors import ABORTED, ended_early, provider_error

REASONING_FIELDS = ("reasoning", "reasoning_content")
_LENGTH = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
_FILTER = ("content_filter", "sensitive", "safety", "recitation", "refusal", "prohibited_content")
_DECODER = json.JSONDecoder(strict=False)


class Reader:
    def __init__(self, system: str, max_tokens: int | None, expects_thought: bool) -> None:
        self.done = False
        """The stream's `[DONE]` line has come."""
        self.had_unopened_thought = False
        """The text had reasoning with only a closing tag."""
        self.finish = ""
        self.chunks = 0
        self._streamed, self._expects_thought = True, expects_thought
        self._system, self._max_tokens = system, max_tokens
        self._filter = thinking.ReasoningFilter(expects_thought)
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._thoughts: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._calls: list[PartialCall] = []
        self._usage: dict[str, Any] = {}
        self._partial_line, self._partial_event, self._has_choices = bytearray(), "", False

    @property
    def is_calling(self) -> bool:
        """A tool call has begun. An answer's text, if it has any, comes before that."""
        return bool(self._calls)

    def read_whole(self, body: bytes) -> None:
        self._add(_decode(body.decode(errors="replace")))
        self._streamed = False

    def read_stream(self, data: bytes) -> str:
        """Take the next bytes of the stream, split anywhere. Returns the new text that can be shown to the user."""
        lines, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._partial_line += rest
            return ""
        lines = bytes(self._partial_line) + lines
        self._partial_line = bytearray(rest)
        known_pieces = len(self._text)
        self._add_lines(lines.decode(errors="replace"))
        return self._filter.feed("".join(self._text[known_pieces:]))

    def _add_lines(self, lines: str) -> None:
        for line in lines.split("\n"):
            if line.startswith("data:"):
                self._add_line(line[5:].strip())
            elif self._partial_event and not line.strip():
                raise ValueError("an event is not JSON")
            elif line.startswith(("error:", "{")):  # llama.cpp, and proxies that fail halfway
                raise provider_error(None, line)

    def _add_line(self, line: str) -> None:
        if line == "[DONE]":
            self.done = True
        elif line:
            try:
                chunk = _decode(self._partial_event + line)
            except ValueError:
                self._partial_event += line + "\n"  # An event may take several lines.
                return
            self._partial_event = ""
            self._add(chunk)

    def _add(self, chunk: dict[str, Any]) -> None:
        if error := chunk.get("error") or (chunk.get("object") == "error" and chunk):
            raise _embedded_error(error)
        self.chunks += 1
        if usage := chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self._usage = usage
        if not (choices := chunk.get("choices")):
            return
        choice, self._has_choices = choices[0], True
        if error := choice.get("error"):
            raise _embedded_error(error)
        self.finish = choice.get("finish_reason") or self.finish
        self._usage = choice.get("usage") or self._usage
        if delta := choice.get("delta"):
            self._add_message(delta, is_delta=True)
        elif (message := choice.get("message")) and not (self._text or self._calls):
            self._add_message(message, is_delta=False)

    def _add_message(self, message: dict[str, Any], *, is_delta: bool) -> None:
        content = message.get("content")
        if isinstance(content, str):
            self._text.append(content)
        elif content:
            self._add_blocks(content)
        if field := next((name for name in REASONING_FIELDS if message.get(name)), None):
            self._add_thought(field, message[field])
        if refusal := message.get("refusal"):
            self._refusal.append(refusal)
        self._details += message.get("reasoning_details") or ()
        legacy_call = message.get("function_call")
        for piece in message.get("tool_calls") or ([{"function": legacy_call}] if legacy_call else ()):
            if is_delta:
                add_delta(self._calls, read_delta(piece))
            else:
                self._calls.append(read_delta(piece))

    def _add_blocks(self, blocks: list[dict[str, Any]]) -> None:
        for block in blocks:
            if block.get("type") == "text":
                self._text.append(block["text"])
            elif block.get("type") == "thinking":
                thought = block["thinking"]
                self._add_thought("thinking", thought if isinstance(thought, str) else _texts(thought))

    def _add_thought(self, field: str, text: Any) -> None:
        if isinstance(text, str):
            self._thoughts.setdefault(field, []).append(text)
            self._filter.disable()

    def answer(self) -> ModelAnswer:
        finish = self.finish.lower()
        self._calls = without_repeats([call for call in self._calls if not call.blank], self._streamed)
        if not self._has_choices:
            raise ModelError("the provider's answer has no choices", retryable=True)
        # A proxy may add the last line to a stream that broke, but not the usage.
        if self._streamed and not (finish or (self.done and self._usage)):
            raise ended_early()
        if finish in ABORTED:
            raise ModelError(f"the provider gave up on its answer ({finish})", retryable=True)
        answer = ModelAnswer("".join(self._text))
        self._fill_usage(answer)
        if self._refusal or finish.startswith(_FILTER):
            answer.stop, answer.text = "refusal", "".join(self._refusal)
            return answer
        if finish in _LENGTH or (self._calls and self._calls_are_cut(answer.tokens_out)):
            answer.stop = "length"
        answer.tool_calls = [ToolCall(call.id, call.name, call.args) for call in self._calls]
        given = (
            {"call_id": c.id, "given_id": c.id} for c in self._calls if c.id and not CALL_ID.fullmatch(c.id)
        )
        answer.parts = tuple(given) or None
        answer.reasoning = tuple(self._reasoning(answer)) or None
        return answer

    def _calls_are_cut(self, tokens_out: int) -> bool:
        """Whether the last call was cut off. vLLM reports `tool_calls`, not `length`, for any answer with a call."""
        last, limit = self._calls[-1], self._max_tokens or math.inf
        return (
            tokens_out == limit
            or (tokens_out > limit and not last.complete)
            or (len(self._calls) > 1 and last.cut_short)
        )

    def _fill_usage(self, answer: ModelAnswer) -> None:
        usage = self._usage
        details = usage.get("prompt_tokens_details") or {}
        answer.tokens_in = _number(usage.get("prompt_tokens"))
        # Some servers leave reasoning out of `completion_tokens`, but not out of the total.
        rest = _number(usage.get("total_tokens")) - answer.tokens_in if answer.tokens_in else 0
        answer.tokens_out = max(_number(usage.get("completion_tokens")), rest)
        cached = (
            details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
        )
        answer.tokens_cached = _number(cached)
        answer.tokens_cache_written = _number(details.get("cache_write_tokens"))

    def _reasoning(self, answer: ModelAnswer) -> list[dict[str, Any]]:
        """The reasoning, as Pydantic AI's blocks. Reasoning between tags is also removed from the answer's text."""
        thoughts = {field: "".join(pieces) for field, pieces in self._thoughts.items()}
        cut_in_thought = self._expects_thought and answer.stop == "length" and not answer.tool_calls
        if not thoughts and cut_in_thought and thinking.CLOSE not in answer.text:
            thoughts, answer.text = {"content": answer.text}, ""
        elif not thoughts and "think>" in answer.text:
            opened = thinking.OPEN in answer.text
            thought, answer.text = thinking.split(answer.text, self._expects_thought)
            self.had_unopened_thought = thought is not None and not opened
            thoughts = {"content": thought} if thought else {}
        common = {"signature": None, "provider_name": self._system, "provider_details": None}
        blocks: list[dict[str, Any]] = [
            {"content": text, "id": field, **common} for field, text in thoughts.items()
        ]
        if self._details:
            details = {"reasoning_details": _join_details(self._details)}
            blocks.append({"content": "", "id": "reasoning_details", **common, "provider_details": details})
        return blocks + [
            {
                "call_id": call.id,
                "provider_name": self._system,
                "provider_details": {"extra_content": call.extra},
            }
            for call in self._calls
            if call.extra
        ]


def _embedded_error(error: Any) -> ModelError:
    """Classify an error inside a 200 response. The error may name the status that it would have had."""
    codes = (
        [str(error.get(name)) for name in ("code", "status_code", "status")]
        if isinstance(error, dict)
        else []
    )
    status = next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), None)
    return provider_error(status, json.dumps(error))


def _decode(text: str) -> Any:
    return _DECODER.decode(quote_objects(text.encode(), ARGUMENTS).decode())


def _number(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def _texts(blocks: list[dict[str, Any]]) -> str:
    return "".join(block.get("text", "") for block in blocks)


def _join_details(pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join OpenRouter's `reasoning_details`, which it streams in pieces and wants back whole."""
    whole: list[dict[str, Any]] = []
    for piece in pieces:
        last = whole[-1] if whole else {}
        key = "summary" if "summary" in piece else "text"
        if key in last and all(last.get(name) == piece.get(name) for name in ("type", "index")):
            text = (last[key] or "") + (piece.get(key) or "")
            last.update({name: value for name, value in piece.items() if value}, **{key: text})
        else:
            whole.append(dict(piece))
    return whole
