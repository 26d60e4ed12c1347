"""A TCP proxy on loopback, whose connections can be cut, silenced or slowed."""

import asyncio
from contextlib import suppress

from aw_bridge.protocol.frames import FrameParser


class Proxy:
    def __init__(self, url):
        self._scheme, _, address = url.partition("://")
        self.target = int(address.rpartition(":")[2])
        """The port that new connections go to."""
        self.rewrite = {}
        """Bytes that the client sends, and what the server gets in their place."""
        self._writers = set()
        self.open = True
        self.cut_on = None
        """Once the client sends these bytes, they are lost and the connections are cut."""
        self.cuts = 0
        self.silent = False
        """Bytes are held, in both directions, as in a partition that sends no reset."""
        self.silent_to = None
        """Likewise, but only for connections on which the client began by sending any of these bytes."""
        self.deaf_after = None
        """Once the client has sent these bytes, that connection's replies are held until this is None again."""
        self.deafened = False
        self.bytes_per_second = None
        """Shared by all connections."""
        self.on_frame = None
        """Called with each message that a NATS server sends."""
        self._deaf, self._free_at, self._greetings = None, 0, {}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{self._scheme}://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.close()

    def cut(self):
        self.cuts += 1
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()

    def close(self):
        self.open = False
        self.cut()

    async def _connect(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            if self.open:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
                self._writers |= {writer, far_writer}
                self._greetings[writer] = b""
                await asyncio.gather(
                    self._pipe(reader, far_writer, writer), self._pipe(far_reader, writer, writer)
                )
        self._greetings.pop(writer, None)
        writer.transport.abort()

    def _holds(self, writer, client):
        chosen = self.silent_to and any(part in self._greetings.get(client, b"") for part in self.silent_to)
        return self.silent or chosen or (self.deaf_after and writer is self._deaf)

    async def _pipe(self, reader, writer, client):
        outbound, clock = writer is not client, asyncio.get_running_loop().time
        parser = FrameParser(lambda _, frame: self.on_frame(frame), lambda _: asyncio.sleep(0))
        with suppress(OSError):
            while self.open and (data := await reader.read(65536)) and not writer.is_closing():
                if self.on_frame and not outbound:
                    await parser.parse(data)
                if outbound and self.cut_on and self.cut_on in data:
                    self.cut_on = None
                    self.cut()
                    return
                if outbound and self.deaf_after and self.deaf_after in data:
                    self._deaf, self.deafened = client, True
                if outbound and len(self._greetings.get(client, b"")) < 100:
                    self._greetings[client] = self._greetings.get(client, b"") + data[:100]
                while self.open and self._holds(writer, client) and not writer.is_closing():
                    await asyncio.sleep(0.01)
                if self.bytes_per_second:
                    self._free_at = max(self._free_at, clock()) + len(data) / self.bytes_per_second
                    await asyncio.sleep(self._free_at - clock())
                if writer.is_closing():
                    break
                for sent, given in self.rewrite.items() if outbound else ():
                    data = data.replace(sent, given)
                writer.write(data)
                await writer.drain()
        writer.close()
        self._writers.discard(writer)
