"""The embedded Redis behind the wire protocol, with what a real server adds: a replica, `maxmemory` and sentinels."""

import asyncio
import copy
import hashlib
from collections import deque

import hiredis

from aw_ledger.embedded.interpreter import Interpreter
from aw_ledger.embedded.keyspace import WRITES, CommandError, Keyspace

_NEED_MEMORY = {
    b"SET",
    b"SETRANGE",
    b"INCRBY",
    b"HSET",
    b"HSETNX",
    b"HINCRBY",
    b"HINCRBYFLOAT",
    b"RPUSH",
    b"ZADD",
}
_REPLICATION_SECONDS = 0.001


class Data(Keyspace):
    def __init__(self):
        super().__init__()
        self.full = self.read_only = self.script_has_written = False
        self._shared = set()
        """Keys whose values a snapshot may have too."""

    def snapshot(self):
        """A value is copied only when either side first changes it."""
        other = Data()
        other.values, other.expiries = dict(self.values), dict(self.expiries)
        self._shared, other._shared = {*self.values}, {*self.values}
        return other

    def execute(self, name, *args):
        if name in WRITES:
            if self.read_only:
                raise CommandError("READONLY You can't write against a read only replica.")
            if self.full and name in _NEED_MEMORY and not self.script_has_written:
                raise CommandError("OOM command not allowed when used memory > 'maxmemory'.")
            self.script_has_written = True
            if (key := args[0]) in self._shared and key in self.values:
                self.values[key] = copy.deepcopy(self.values[key])
            self._shared.discard(key)
        return super().execute(name, *args)


class RedisModel:
    """A replica that is up to date shares its master's `data`."""

    def __init__(self):
        self.data, self.scripts = Data(), {}
        self._interpreter = Interpreter(self.data)
        self.is_replica = self.has_had_replica = self.has_replica = False
        self.replicated = None
        """While replication lags, all that its replica has."""

    def connect(self):
        return Client(self.answer)

    def answer(self, name, *args):
        data = self._interpreter.keyspace = self.data
        data.read_only, data.script_has_written = self.is_replica, False
        data.read_clock()
        data.changed.clear()
        if name == b"EVAL":
            self.scripts[digest := hashlib.sha1(args[0]).hexdigest().encode()] = args[0].decode()
            return self._run(digest, *args[1:])
        if name == b"EVALSHA":
            return self._run(*args)
        if name == b"WAIT":
            return asyncio.ensure_future(self._wait(*map(int, args)))
        if name == b"HELLO":
            return [b"role", b"replica" if self.is_replica else b"master"]
        if name == b"INFO":
            about = b"maxmemory_policy:noeviction aof_enabled:1 repl_backlog_active:%d" % self.has_had_replica
            return about + b" slave0:state=online" * self.has_replica
        return data.execute(name, *args)

    def _run(self, digest, count, *args):
        if digest not in self.scripts:
            raise CommandError("NOSCRIPT No matching script. Please use EVAL.")
        return self._interpreter.run(self.scripts[digest], args[: int(count)], args[int(count) :])

    async def _wait(self, wanted, milliseconds):
        await asyncio.sleep(_REPLICATION_SECONDS)
        if self._replicas_up_to_date() < wanted:
            await asyncio.sleep(milliseconds / 1000)
        return self._replicas_up_to_date()

    def _replicas_up_to_date(self):
        return int(self.has_replica and not self.replicated)


class SentinelModel:
    """One of three. It knows only what `servers.py` has told it."""

    def __init__(self, port):
        self.port = self.named_port = port
        """During a failover that it leads, it names the new master before it describes that one."""
        self.epoch, self.failing_over, self.since = 0, False, 0

    def connect(self):
        return Client(self.answer)

    def switch(self, port, epoch):
        self.port = self.named_port = port
        self.epoch, self.failing_over, self.since = epoch, False, asyncio.get_running_loop().time()

    def answer(self, _sentinel, what, _name):
        if what == b"GET-MASTER-ADDR-BY-NAME":
            return [b"127.0.0.1", b"%d" % self.named_port]
        about = {
            "ip": "127.0.0.1",
            "port": self.port,
            "flags": "master,failover_in_progress" if self.failing_over else "master",
            "config-epoch": self.epoch,
            "role-reported-time": int((asyncio.get_running_loop().time() - self.since) * 1000),
            "num-other-sentinels": 2,
            "num-slaves": 1,
        }
        return [str(part).encode() for pair in about.items() for part in pair]


class Client(asyncio.Protocol):
    """The server's side of one connection. A command that blocks holds up those behind it."""

    def __init__(self, answer):
        self._answer, self._reader, self._commands, self._blocked = answer, hiredis.Reader(), deque(), False

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._reader.feed(data)
        self._commands.extend(iter(self._reader.gets, False))
        self._work()

    def _work(self):
        while self._commands and not self._blocked:
            name, *args = self._commands.popleft()
            try:
                reply = "OK" if name in (b"CLIENT", b"PING") else self._answer(name, *args)
            except CommandError as error:
                reply = error
            if isinstance(reply, asyncio.Future):
                self._blocked = True
                reply.add_done_callback(self._unblock)
            else:
                self._transport.write(_encoded(reply))

    def _unblock(self, reply):
        self._transport.write(_encoded(reply.result()))
        self._blocked = False
        if not self._transport.is_closing():
            self._work()


def _encoded(reply):
    if isinstance(reply, bytes):
        return b"$%d\r\n%b\r\n" % (len(reply), reply)
    if isinstance(reply, int):
        return b":%d\r\n" % reply
    if isinstance(reply, list):
        return b"*%d\r\n%b" % (len(reply), b"".join(map(_encoded, reply)))
    if reply is None:
        return b"$-1\r\n"
    return f"{'+' if isinstance(reply, str) else '-'}{str(reply).splitlines()[0]}\r\n".encode()
