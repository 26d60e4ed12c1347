"""Streams a model's text, so that an attempt's deltas add up to its final text."""

from collections.abc import Callable

from aw_runtime.core.progress import Progress
from aw_runtime.core.values import clean

Notify = Callable[[Progress], None]


class Deltas:
    """The deltas of an attempt. `mask` takes each piece of text, and returns what is safe to send so far."""

    def __init__(self, notify: Notify, mask: Callable[[str], str] | None) -> None:
        self._notify, self._mask = notify, mask
        self._said: list[str] = []
        self._half = ""

    def add(self, text: str) -> None:
        text, self._half = self._half + text, ""
        if text and "\ud800" <= text[-1] <= "\udbff":  # The rest of the character is still to come.
            text, self._half = text[:-1], text[-1]
        if text := self._mask(clean(text)) if self._mask else clean(text):
            self._say(text)

    def finish(self, text: str) -> None:
        said = "".join(self._said)
        if not text.startswith(said):
            self._notify(Progress("model.retracted"))
            said, self._said = "", []
        if rest := text[len(said) :]:
            self._say(rest)

    def _say(self, text: str) -> None:
        self._said.append(text)
        self._notify(Progress("model.delta", text))
