"""A TCP proxy on loopback, whose connections can be cut."""

import asyncio
from contextlib import suppress


class Proxy:
    def __init__(self, url):
        self._scheme, _, address = url.partition("://")
        self._target = int(address.rpartition(":")[2])
        self._writers = set()
        self.open = True
        self.cut_on = None
        """Once the client sends these bytes, they are lost and the connections are cut."""
        self.cuts = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"{self._scheme}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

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
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
                self._writers |= {writer, far_writer}
                await asyncio.gather(
                    self._pipe(reader, far_writer, True), self._pipe(far_reader, writer, False)
                )
        writer.transport.abort()

    async def _pipe(self, reader, writer, outbound):
        with suppress(OSError):
            while self.open and (data := await reader.read(65536)) and not writer.is_closing():
                if outbound and self.cut_on and self.cut_on in data:
                    self.cut_on = None
                    self.cut()
                    return
                writer.write(data)
                await writer.drain()
        writer.close()
        self._writers.discard(writer)
