"""The Redis commands that the ledger uses, with the options that it gives them.

`tests/ledger/test_embedded.py` holds each equal to a real server's.
"""

import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from aw_ledger.embedded.sorted_set import SortedSet

Hash = dict[bytes, bytes]
Value = bytearray | Hash | list[bytes] | SortedSet
Reply = bytes | str | int | list[Any] | None
"""A `str` is a status, such as OK."""
V = TypeVar("V", bytearray, Hash, list[bytes], SortedSet)
Method = TypeVar("Method", bound=Callable[..., Reply])

COMMANDS: dict[bytes, Callable[..., Reply]] = {}
WRITES: set[bytes] = set()
"""The commands that may change their key. No command here changes more than one."""


class CommandError(Exception):
    """Redis would answer with this error."""


def _reads(method: Method) -> Method:
    COMMANDS[method.__name__.strip("_").upper().encode()] = method
    return method


def _writes(method: Method) -> Method:
    WRITES.add(method.__name__.strip("_").upper().encode())
    return _reads(method)


def _integer(digits: bytes | bytearray) -> int:
    try:
        return int(digits)
    except ValueError:
        raise CommandError("ERR value is not an integer or out of range") from None


def _ranks(length: int, first: bytes, last: bytes) -> range:
    """Both ends are included, and a negative one counts from the end."""
    return range(length)[_integer(first) : _integer(last) + 1 or None]


def _score(score: float) -> bytes:
    return b"%.17g" % score


class Keyspace:
    def __init__(self, clock: Callable[[], float] = lambda: time.time()) -> None:
        self.values: dict[bytes, Value] = {}
        self.expiries: dict[bytes, int] = {}
        """In milliseconds since the epoch."""
        self.changed: dict[bytes, None] = {}
        """The keys that have been written or have expired since the owner last cleared this."""
        self._clock = clock
        self.read_clock()

    def read_clock(self) -> None:
        """Time stands still between calls to this, as it does during a script in Redis."""
        self._microseconds = round(self._clock() * 1e6)
        self._now = self._microseconds // 1000

    def execute(self, name: bytes, *args: bytes) -> Reply:
        if not (command := COMMANDS.get(name)):
            raise CommandError(f"ERR unknown command {name!r}")
        if args and self.expiries.get(args[0], self._now) < self._now:
            self.delete(args[0])
        if name not in WRITES:
            return command(self, *args)
        self.changed[key := args[0]] = None
        try:
            return command(self, *args)
        finally:
            if not (value := self.values.get(key)) and type(value) is not bytearray:
                self.delete(key)  # Redis keeps no empty hash, list or set.

    def delete(self, key: bytes) -> bool:
        self.expiries.pop(key, None)
        self.changed[key] = None
        return self.values.pop(key, None) is not None

    def drop_expired(self) -> None:
        for key in [key for key, expiry in self.expiries.items() if expiry < self._now]:
            self.delete(key)

    def _read(self, key: bytes, kind: type[V]) -> V:
        """An empty value stands for a missing key."""
        value = self.values.get(key)
        if value is None:
            return kind()
        if not isinstance(value, kind):
            raise CommandError("WRONGTYPE Operation against a key holding the wrong kind of value")
        return value

    def _create(self, key: bytes, kind: type[V]) -> V:
        value = self.values[key] = self._read(key, kind)
        return value

    # Keys

    @_reads
    def _time(self) -> Reply:
        return [b"%d" % part for part in divmod(self._microseconds, 10**6)]

    @_reads
    def _exists(self, key: bytes) -> Reply:
        return int(key in self.values)

    @_reads
    def _scan(self, _cursor: bytes, _match: bytes, pattern: bytes, *_count: bytes) -> Reply:
        self.drop_expired()
        return [b"0", [key for key in self.values if fnmatchcase(key, pattern)]]

    @_writes
    def _del(self, key: bytes) -> Reply:
        return int(self.delete(key))

    @_writes
    def _unlink(self, key: bytes) -> Reply:
        return self._del(key)

    @_writes
    def _pexpire(self, key: bytes, milliseconds: bytes) -> Reply:
        if (lifetime := _integer(milliseconds)) <= 0 or key not in self.values:
            return self._del(key)
        self.expiries[key] = self._now + lifetime
        return 1

    @_reads
    def _pttl(self, key: bytes) -> Reply:
        return self.expiries[key] - self._now if key in self.expiries else -1 if key in self.values else -2

    # Strings

    @_reads
    def _get(self, key: bytes) -> Reply:
        return bytes(self._read(key, bytearray)) if key in self.values else None

    @_reads
    def _getrange(self, key: bytes, start: bytes, end: bytes) -> Reply:
        return bytes(self._read(key, bytearray)[_integer(start) : _integer(end) + 1])

    @_reads
    def _strlen(self, key: bytes) -> Reply:
        return len(self._read(key, bytearray))

    @_writes
    def _set(self, key: bytes, value: bytes, *options: bytes) -> Reply:
        if (b"NX" if key in self.values else b"XX") in options:
            return None
        self.values[key] = bytearray(value)
        if b"PX" in options:
            self._pexpire(key, options[options.index(b"PX") + 1])
        elif b"KEEPTTL" not in options:
            self.expiries.pop(key, None)
        return "OK"

    @_writes
    def _setrange(self, key: bytes, offset: bytes, data: bytes) -> Reply:
        value, start = self._create(key, bytearray), _integer(offset)
        value += bytes(max(0, start - len(value)))
        value[start : start + len(data)] = data
        return len(value)

    @_writes
    def _incrby(self, key: bytes, amount: bytes) -> Reply:
        total = _integer(self._read(key, bytearray) if key in self.values else b"0") + _integer(amount)
        self.values[key] = bytearray(b"%d" % total)
        return total

    # Hashes

    @_reads
    def _hget(self, key: bytes, field: bytes) -> Reply:
        return self._read(key, dict).get(field)

    @_reads
    def _hmget(self, key: bytes, *fields: bytes) -> Reply:
        return [*map(self._read(key, dict).get, fields)]

    @_reads
    def _hgetall(self, key: bytes) -> Reply:
        return [part for pair in self._read(key, dict).items() for part in pair]

    @_reads
    def _hlen(self, key: bytes) -> Reply:
        return len(self._read(key, dict))

    @_writes
    def _hset(self, key: bytes, *pairs: bytes) -> Reply:
        before = len(fields := self._create(key, dict))
        fields.update(zip(pairs[::2], pairs[1::2], strict=True))
        return len(fields) - before

    @_writes
    def _hsetnx(self, key: bytes, field: bytes, value: bytes) -> Reply:
        return 0 if field in self._read(key, dict) else self._hset(key, field, value)

    @_writes
    def _hdel(self, key: bytes, *names: bytes) -> Reply:
        fields = self._read(key, dict)
        return sum(fields.pop(name, None) is not None for name in names)

    @_writes
    def _hincrby(self, key: bytes, field: bytes, amount: bytes) -> Reply:
        total = _integer(self._read(key, dict).get(field, b"0")) + _integer(amount)
        self._hset(key, field, b"%d" % total)
        return total

    @_writes
    def _hincrbyfloat(self, key: bytes, field: bytes, amount: bytes) -> Reply:
        self._hset(key, field, total := _score(float(self._read(key, dict).get(field, 0)) + float(amount)))
        return total

    # Lists

    @_reads
    def _llen(self, key: bytes) -> Reply:
        return len(self._read(key, list))

    @_reads
    def _lrange(self, key: bytes, first: bytes, last: bytes) -> list[bytes]:
        items = self._read(key, list)
        return [items[rank] for rank in _ranks(len(items), first, last)]

    @_reads
    def _lindex(self, key: bytes, index: bytes) -> Reply:
        return next(iter(self._lrange(key, index, index)), None)

    @_writes
    def _rpush(self, key: bytes, item: bytes) -> Reply:
        (items := self._create(key, list)).append(item)
        return len(items)

    @_writes
    def _rpop(self, key: bytes) -> Reply:
        return items.pop() if (items := self._read(key, list)) else None

    @_writes
    def _ltrim(self, key: bytes, first: bytes, last: bytes) -> Reply:
        items = self._read(key, list)
        kept = _ranks(len(items), first, last)
        del items[kept.stop :], items[: kept.start]
        return "OK"

    # Sorted sets

    @_reads
    def _zcard(self, key: bytes) -> Reply:
        return len(self._read(key, SortedSet))

    @_reads
    def _zscore(self, key: bytes, member: bytes) -> Reply:
        score = self._read(key, SortedSet).scores.get(member)
        return None if score is None else _score(score)

    @_reads
    def _zcount(self, key: bytes, low: bytes, high: bytes) -> Reply:
        return len(self._read(key, SortedSet).ranks_by_score(low, high))

    @_reads
    def _zrange(self, key: bytes, first: bytes, last: bytes, *options: bytes) -> list[bytes]:
        found, step = self._read(key, SortedSet), -1 if b"REV" in options else 1
        if b"BYSCORE" in options or b"BYLEX" in options:
            between = found.ranks_by_score if b"BYSCORE" in options else found.ranks_by_member
            ranks = between(*(first, last)[::step])[::step]
        else:
            ranks = range(len(found))[::step][_integer(first) : _integer(last) + 1 or None]
        if b"LIMIT" in options:
            offset, count = map(_integer, options[options.index(b"LIMIT") + 1 :][:2])
            ranks = ranks[offset:][:count]
        if b"WITHSCORES" in options:
            return [
                part for member in found.members(ranks) for part in (member, _score(found.scores[member]))
            ]
        return found.members(ranks)

    @_writes
    def _zadd(self, key: bytes, *args: bytes) -> Reply:
        before = len(found := self._create(key, SortedSet))
        pairs = args[1:] if (only_higher := args[0] == b"GT") else args
        for score, member in zip(map(float, pairs[::2]), pairs[1::2], strict=True):
            found.add(member, max(score, found.scores.get(member, score)) if only_higher else score)
        return len(found) - before

    @_writes
    def _zrem(self, key: bytes, *members: bytes) -> Reply:
        return sum(map(self._read(key, SortedSet).remove, members))

    @_writes
    def _zremrangebyrank(self, key: bytes, first: bytes, last: bytes) -> Reply:
        return self._zrem(key, *self._zrange(key, first, last))

    @_writes
    def _zremrangebyscore(self, key: bytes, low: bytes, high: bytes) -> Reply:
        return self._zrem(key, *self._zrange(key, low, high, b"BYSCORE"))
