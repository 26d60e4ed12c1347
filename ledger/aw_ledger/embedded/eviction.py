"""Bounds the embedded ledger's memory, by dropping the oldest records of each kind. Work in progress is spared."""

import re
from collections import OrderedDict, defaultdict

from aw_ledger.embedded.keyspace import Keyspace

MAX_RECORDS = 10_000
MAX_BYTES = 64 * 2**20
"""Both limits apply to each kind of record by itself."""

_KEY = re.compile(rb"([^{]*\{(\w+\.)?[^}]*\})(?::(\w+))?")
"""A key's owner, which is a session unless it has a prefix such as `user.`, and then the key's kind."""
_PARTS_OF_A_SESSION = (b"", b":history", b":notes", b":routes", b":recorded", b":users")
_OTHER_KINDS = (
    b"result",
    b"journal",
    b"attachment",
    b"facts",
    b"letter",
    b"passed",
    b"forgotten",
    b"shared",
    b"sessions",
)


class _Pool(OrderedDict[bytes, int]):
    """The sizes of one kind's records, oldest first."""

    bytes_held = 0

    def discard(self, key: bytes) -> None:
        self.bytes_held -= self.pop(key, 0)

    def add(self, key: bytes, size: int) -> list[bytes]:
        """Returns the records that have to go to make room."""
        self[key], evicted = size, []
        self.bytes_held += size
        while len(self) > MAX_RECORDS or (self.bytes_held > MAX_BYTES and len(self) > 1):
            evicted.append(next(iter(self)))
            self.discard(evicted[-1])
        return evicted


class Evictor:
    """The backlog, the timers, and the counts of usage and tokens aren't bounded here: they only expire."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._pools = defaultdict[bytes, _Pool](_Pool)

    def make_room(self) -> None:
        """To be called after each command or script."""
        changed, self._keyspace.changed = self._keyspace.changed, {}
        for key in changed:
            if not (parts := _KEY.match(key)):
                continue
            owner, prefix, kind = parts.groups(b"")
            if kind in _OTHER_KINDS or (prefix and not kind):
                self._count_record(key, owner, kind or prefix)
            elif not prefix:
                self._count_session(owner)

    def _count_session(self, session: bytes) -> None:
        """The list of a session's records outlasts the session, so that a forget still finds those."""
        (pool := self._pools[b"session"]).discard(session)
        fields = self._hash(session)
        busy = b"progress" in fields or any(name.startswith(b"q:") for name in fields)
        owed = any(session + part in self._keyspace.values for part in (b":aside", b":outbox"))
        if fields and not busy and not owed:
            for evicted in pool.add(session, sum(self._size(session + part) for part in _PARTS_OF_A_SESSION)):
                for part in _PARTS_OF_A_SESSION:
                    self._keyspace.delete(evicted + part)

    def _count_record(self, key: bytes, owner: bytes, kind: bytes) -> None:
        fields = self._hash(key)
        self._pools[kind].discard(key)
        if kind == b"result":  # Until it has a body it is only a mark, and marks mustn't push out answers.
            self._pools[b"mark"].discard(key)
            kind = kind if b"body" in fields else b"mark"
        is_open_run = key == owner + b":journal:" + self._hash(owner).get(b"run", b"")
        if key not in self._keyspace.values:
            self._unlist(key)
        elif not (is_open_run or fields.get(b"hold") == b"held"):
            for evicted in self._pools[kind].add(key, self._size(key)):
                self._keyspace.delete(evicted)
                self._unlist(evicted)

    def _unlist(self, record: bytes) -> None:
        self._keyspace.execute(b"ZREM", record.partition(b"}")[0] + b"}:records", record)

    def _hash(self, key: bytes) -> dict[bytes, bytes]:
        return value if isinstance(value := self._keyspace.values.get(key), dict) else {}

    def _size(self, key: bytes) -> int:
        value = self._keyspace.values.get(key, b"")
        if isinstance(value, dict):
            return sum(map(len, value)) + sum(map(len, value.values()))
        return sum(map(len, value)) if isinstance(value, list) else len(value)
