"""Separates an answer from the reasoning that some servers put in front of it, between <think> tags."""

import re

from aw_runtime.core.values import is_json

OPEN, CLOSE = "<think>", "</think>"
_MENTION = re.compile(rf"""[`'"“‘«(]{CLOSE}[`'"”’»)]|[^\n] {CLOSE}[ ,.;:?!]""")  # noqa: RUF001


def split(text: str, expected: bool) -> tuple[str | None, str]:
    """Return the reasoning, or None, and the answer.

    A chat template may put the opening tag in the prompt, so the text may have only the closing tag.
    """
    thought, closed, answer = text.partition(CLOSE)
    if thought.lstrip().startswith(OPEN):
        return thought.lstrip().removeprefix(OPEN).strip(), answer.lstrip()
    if not closed or is_json(text) or (not expected and _is_quoted(text, thought)):
        return None, text
    return thought.strip(), answer.lstrip()


def _is_quoted(text: str, before: str) -> bool:
    """Whether the text only mentions the closing tag, as in quotation marks or in code."""
    in_code = before.count("```") % 2 and "```" in text[len(before) :]
    mention = _MENTION.search(text, max(0, len(before) - 2), len(before) + len(CLOSE) + 1)
    return bool(OPEN in before or in_code or mention)


class ReasoningFilter:
    """Filters reasoning out of a stream. Only text that is certainly or very likely the answer gets through."""

    def __init__(self, in_thought: bool) -> None:
        self._held = ""
        self._state = "thought" if in_thought else "start"

    def disable(self) -> None:
        """Let all text through, since the server sends reasoning in a field of its own."""
        self._state = "answer"

    def feed(self, text: str) -> str:
        held = self._held = self._held + text
        if self._state == "start":
            if OPEN.startswith(held.lstrip()):
                return ""
            self._state = "thought" if held.lstrip().startswith(OPEN) else "unsure"
        if self._state == "thought":
            _, closed, held = held.partition(CLOSE)
            self._held, self._state = (held, "gap") if closed else (self._held[-len(CLOSE) :], "thought")
        if self._state == "gap" and (held := held.lstrip()):
            self._state = "answer"
        if self._state == "unsure" and CLOSE in held:
            self._state = "shut"  # Only the whole text shows whether that tag ends reasoning or is quoted.
        if self._state == "answer":
            self._held = ""
            return held
        if self._state != "unsure":
            return ""
        at = held.rfind("<")
        at = at if at >= 0 and CLOSE.startswith(held[at:]) else len(held)
        self._held = held[at:]
        return held[:at]
