"""TCP between simulated processes. A server is known by its port alone."""

import asyncio
import hashlib
import itertools
import struct
from collections import defaultdict, deque
from types import SimpleNamespace

_END = None
"""Stands for the end of a stream, among its chunks."""


class Network:
    """A chunk takes about `latency` seconds. One in a hundred takes up to `spike`, and holds up those behind it."""

    def __init__(self, rng, latency, spike):
        self._rng, self._latency, self._spike = rng, latency, spike
        self._listeners, self._ports = {}, itertools.count(5000)
        self._routes = defaultdict(Route)
        self.trace = hashlib.blake2b(digest_size=16)
        """Of every byte that has been delivered, and when."""

    def route(self, place, port):
        return self._routes[place, port]

    def delay(self):
        draw = self._rng.random()
        return self._spike * draw * 100 if draw < 0.01 else self._latency * (0.5 + draw)

    def listen(self, process, protocol_factory, port=None):
        self._listeners[port := port or next(self._ports)] = process, protocol_factory
        address = SimpleNamespace(getsockname=lambda: ("127.0.0.1", port))
        return SimpleNamespace(port=port, sockets=[address], close=lambda: self._listeners.pop(port))

    async def connect(self, process, port, protocol_factory):
        await asyncio.sleep(self.delay())
        route = self.route(process.place, port)
        if not route.open or port not in self._listeners:
            raise ConnectionRefusedError(f"port {port}")
        server, serve = self._listeners[port]
        near, far = End(self, route, process), End(self, route, server)
        near.peer, far.peer = far, near
        server.call_soon(lambda: far.attach(serve()))
        near.attach(protocol_factory())
        return near, near.protocol


class Route:
    """One machine's way to one server, with the switches that the harness's proxy has."""

    def __init__(self):
        self.open, self._silent, self.ends = True, False, {}

    @property
    def silent(self):
        """Bytes are held, in both directions, as in a partition that sends no reset."""
        return self._silent

    @silent.setter
    def silent(self, silent):
        self._silent = silent
        for end in self.ends:
            end.process.call_soon(end.receive)

    def cut(self):
        for end in [*self.ends]:
            end.lose(ConnectionResetError())

    def close(self):
        self.open = False
        self.cut()


class End(asyncio.Transport):
    """One end of a connection."""

    def __init__(self, network, route, process):
        super().__init__({"peername": ("127.0.0.1", 0), "sockname": ("127.0.0.1", 0)})
        self.process, self.protocol, self.peer = process, None, None
        self._network, self._route, self._scheduler = network, route, process.scheduler
        self._inbound, self._written_at, self._closed = deque(), 0, False
        route.ends[self] = process.connections[self] = None

    def attach(self, protocol):
        self.protocol = protocol
        protocol.connection_made(self)

    def set_protocol(self, protocol):
        self.protocol = protocol

    def write(self, data):
        if not self._closed:
            self._send(bytes(data))

    def _send(self, data):
        """What is written in one tick arrives together."""
        inbound, now = self.peer._inbound, self._scheduler.now
        if inbound and self._written_at == now:
            inbound[-1][1].append(data)
            return
        arrival = max(now + self._network.delay(), inbound[-1][0] if inbound else 0)
        inbound.append((arrival, [data]))
        self._written_at = now
        self.peer.process.call_at(arrival, self.peer.receive)

    def receive(self):
        now, chunks = self._scheduler.now, []
        while self._inbound and self._inbound[0][0] <= now and not self._route.silent:
            chunks += self._inbound.popleft()[1]
        if self._closed or not chunks:
            return
        if data := b"".join(filter(None, chunks)):
            self._network.trace.update(struct.pack("d", now) + data)
            self.protocol.data_received(data)
        if chunks[-1] is _END:
            self.lose(None)

    def close(self):
        """What has been written still arrives."""
        if not self._closed:
            self._send(_END)
            self.lose(None)

    abort = close

    def lose(self, error):
        if not self._closed:
            self._closed = True
            del self._route.ends[self], self.process.connections[self]
            self.process.call_soon(lambda: self.protocol.connection_lost(error))

    def is_closing(self):
        return self._closed

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        """Buffers have no bound here."""

    resume_reading = pause_reading
