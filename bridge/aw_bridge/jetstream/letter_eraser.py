"""Deletes a forgotten session's dead letters."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from aw_bridge.jetstream.dead_letters import DeadLetters
from aw_bridge.protocol.sessions import session_tag


@dataclass(slots=True)
class _SubjectIndex:
    """The letters read so far from one subject: each letter's session tag and origin, by its number."""

    letters: dict[int, tuple[str, str]] = field(default_factory=dict)
    last: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class LetterEraser:
    """Erases sessions' letters. It remembers each letter's session, so that many forgets read a letter only once."""

    def __init__(self) -> None:
        self._created, self._read = "", defaultdict[str, _SubjectIndex](_SubjectIndex)

    async def erase(self, letters: DeadLetters, tenant: str, session: str, before: str) -> int:
        """Delete the letters of the session with this tag that were first sent before `before`. Return the count."""
        subjects, count = await letters.subjects_of([tenant]), 0
        if subjects.created != self._created:  # A stream that is made again numbers its messages from 1.
            self._created, self._read = subjects.created, defaultdict(_SubjectIndex)
        for subject in subjects.names:
            read = self._read[subject]
            async with read.lock:
                async for dead in letters.on(subject, read.last):
                    tag = dead.letter.session or session_tag(dead.tenant, dead.env, dead.session_id)
                    read.last = dead.number
                    read.letters[dead.number] = tag, dead.origin
                for number, (tag, origin) in [*read.letters.items()]:
                    if number < subjects.first:
                        del read.letters[number]
                    elif tag == session and origin < before:
                        count += await letters.delete(number)
                        del read.letters[number]
        return count
