"""NATS messages as bytes. Nothing here decodes text, so no message can stop the read loop."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

_HEAD_START = b"NATS/1.0"


@dataclass(slots=True)
class Frame:
    subject: bytes
    reply: bytes
    head: bytes
    body: bytes

    @property
    def headers(self) -> dict[bytes, bytes]:
        """The headers, by lower-case name. A blank value counts as absent, and the first of a repeated name wins."""
        headers: dict[bytes, bytes] = {}
        for line in self.head.rstrip().split(b"\r\n")[1:]:
            name, _, value = line.partition(b":")
            if value := value.strip():
                headers.setdefault(name.strip().lower(), value)
        return headers

    @property
    def is_delivery(self) -> bool:
        """Whether a consumer has delivered it from a stream. `status` can't tell, since a publisher may set one."""
        return self.reply.startswith(b"$JS.ACK.")

    @property
    def status(self) -> bytes:
        """The code of a status message from the server, such as b"503"."""
        return self.head[9:12] if self.head.startswith(b"NATS/1.0 ") else b""


def head_of(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([_HEAD_START, *map(b": ".join, headers), b"\r\n"])


def publish_command(subject: bytes, reply: bytes, head: bytes, body: bytes) -> bytes:
    if head:
        size = len(head) + len(body)
        return b"HPUB %b %b %d %d\r\n%b%b\r\n" % (subject, reply, len(head), size, head, body)
    return b"PUB %b %b %d\r\n%b\r\n" % (subject, reply, len(body), body)


class FrameParser:
    """Extracts messages from the server's byte stream, and passes every other line to `on_control`."""

    def __init__(
        self, on_frame: Callable[[int, Frame], None], on_control: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._on_frame, self._on_control = on_frame, on_control
        self._unread: list[bytes] = []
        self._missing = 0

    async def parse(self, data: bytes = b"") -> None:
        self._unread.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return
        data, start = b"".join(self._unread), 0
        while (line_end := data.find(b"\r\n", start)) >= 0:
            begin = line_end + 2
            if not data.startswith((b"HMSG ", b"MSG "), start):
                await self._on_control(data[start:begin])
                start = begin
                continue
            kind, subject, sid, *rest = data[start:line_end].split(b" ")
            end = begin + int(rest.pop())
            if len(data) < end + 2:
                self._missing = end + 2 - len(data)
                break
            middle = begin + int(rest.pop()) if kind == b"HMSG" else begin
            self._on_frame(
                int(sid), Frame(subject, rest[0] if rest else b"", data[begin:middle], data[middle:end])
            )
            start = end + 2
        self._unread = [data[start:]] if start < len(data) else []
