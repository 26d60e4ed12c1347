"""Says which events a listener has yet to get, and gives each an id from which any console can carry on.

An id is a time and then a cursor for each run that matters, as in `1798761600000000_9eb682ad96de.3.1.57.1c291ca3`.
A run that began no later than that time, and has no cursor, has been sent whole.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from aw_serve.console.streams.view import Event, RunView
from aw_serve.dispatch.narration import MODEL_STARTED, MODEL_TEXT

_ENDED_CURSORS = 3
"""A session's stream keeps the cursors of its last runs that ended, and its time stays behind those runs.

So a run isn't skipped if NATS lost its events and a later run was sent first, or if its replica's clock is slow.
"""
_MOST_CURSORS = _ENDED_CURSORS + 4
"""A session has at most a parked run and a side turn open. The rest allows for runs that were lost."""
EVENT_ID = rf"^[0-9]{{1,18}}(_[0-9a-z]{{1,32}}(\.[0-9]{{1,9}}){{3}}\.[0-9a-f]{{1,8}}){{0,{_MOST_CURSORS}}}$"


class Cursor(NamedTuple):
    """The last event that was sent. Within an answer, it has the length and checksum of the text so far."""

    step: int = 0
    part: int = 0
    chars: int = 0
    checksum: int = 0

    def __str__(self) -> str:
        return f"{self.step}.{self.part}.{self.chars}.{self.checksum:x}"


class Sent(NamedTuple):
    id: str
    event: Event


def events_after(view: RunView, cursor: Cursor) -> Iterator[tuple[Cursor, Event]]:
    """If the answer no longer begins with the text that was sent, a second `model.started` takes that text back."""
    for step, part, event in view.since(cursor.step, cursor.part):
        if part != MODEL_TEXT:
            if (step, part) > cursor[:2]:
                yield Cursor(step, part), event
            continue
        text, chars = event["text"], cursor.chars if (step, part) == cursor[:2] else 0
        if chars and _checksum(text[:chars]) != cursor.checksum:
            if step > view.told[-1].step and 0 < len(text) < chars:
                return  # This console may only be behind the one that the listener had.
            chars, without_text = 0, {name: value for name, value in event.items() if name != "text"}
            yield Cursor(step, MODEL_STARTED), without_text | {"type": "model.started"}
        if text[chars:]:
            yield Cursor(step, part, len(text), _checksum(text)), event | {"text": text[chars:]}
    if view.has_ended and (last := view.told[-1])[:2] < cursor[:2]:
        yield Cursor(last.step, last.part), last.event  # The run was cut off, and has ended in fewer steps.


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


class Reader:
    """Unless `whole_session`, the listener follows one run, and is taken to have had the runs before it."""

    def __init__(self, last_event_id: str | None = None, *, whole_session: bool = False) -> None:
        self._whole_session = whole_session
        began, *cursors = (last_event_id or "0").split("_")
        self.began = self._latest = int(began)
        """Runs that began by then are new to the listener only if it has their cursors."""
        self._cursors = dict(map(_read_cursor, cursors))
        self._ended: dict[str, int] = {}
        """When each began."""

    @property
    def id(self) -> str:
        cursors = [*self._cursors.items()][-_MOST_CURSORS:]
        return "_".join([str(self._latest), *(f"{run}.{cursor}" for run, cursor in cursors)])

    def run_ids(self, session: str) -> list[str]:
        """The runs of which the listener has had a part."""
        return [f"{session}-{run}" for run in self._cursors]

    def has_had(self, view: RunView) -> bool:
        """For a session's stream: whether the listener has had all of the run."""
        run = _short(view.run_id)
        return run in self._ended or (view.started <= self.began and run not in self._cursors)

    def read(self, view: RunView, *, before_response: bool = False) -> Iterator[Sent]:
        """The listener counts as having each event once it has been taken from here."""
        run = _short(view.run_id)
        for cursor, event in events_after(view, self._cursors.get(run, Cursor())):
            if before_response and "body" in event:
                return
            self._cursors[run] = cursor
            if not self._whole_session:
                self._latest = max(self._latest, view.started)
            yield Sent(self.id, event)
        if view.has_ended or view.gone:
            self._ended[run] = view.started
        ended = sorted((self._ended[each], each) for each in self._cursors if each in self._ended)
        for started, each in ended[:-_ENDED_CURSORS]:
            self._latest = max(self._latest, started)
            del self._cursors[each]


def _short(run_id: str) -> str:
    return run_id.partition("-")[2]


def _read_cursor(text: str) -> tuple[str, Cursor]:
    run, step, part, chars, checksum = text.split(".")
    return run, Cursor(int(step), int(part), int(chars), int(checksum, 16))


def id_at_park(view: RunView, park_id: str) -> str | None:
    """The id of the response with which the run last was in that park."""
    parks = (
        (id_, event.get("body", {}).get("output", {}).get("parked")) for id_, event in Reader().read(view)
    )
    return next(reversed([id_ for id_, park in parks if park and park["id"] == park_id]), None)
