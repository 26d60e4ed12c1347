"""A single connection to NATS. `Link` opens a new one when it is lost."""

import asyncio
import itertools
import re
import ssl
from collections.abc import Callable
from contextlib import suppress

import structlog
from nats import errors

from aw_bridge.connection.access import NatsAccess, Server, address_of, credentials
from aw_bridge.connection.errors import Denied, NoResponders, Refused, TooLarge, Unavailable
from aw_bridge.connection.nats_client import NatsClient
from aw_bridge.connection.patience import Countdown, patience
from aw_bridge.protocol.frames import Frame, publish_command

log = structlog.get_logger()
REQUEST_TIMEOUT = 3
CONFIRM_TIMEOUT = 10
MAX_UNCONFIRMED = 2**21
"""The most bytes to send ahead of a confirmation. More would delay heartbeats and confirmations."""
DENIED = b"403"
_VIOLATION = re.compile(r'permissions violation for publish to "(.*)"')


class _NoGreeting(Unavailable):
    pass


class Socket:
    """A connection on which `send` never waits or raises.

    Whatever is sent after the connection closes is lost, and `confirm` then gives False.
    """

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self.on_denied: Callable[[bytes], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self._nats = NatsClient(self._on_frame)
        self._handlers: dict[int, Callable[[Frame], None]] = {}
        self._inbox = b""
        self._numbers = itertools.count()
        self._listeners: dict[bytes, Callable[[Frame], None]] = {}
        self._asked: dict[bytes, bytes] = {}
        self._requests: dict[bytes, asyncio.Future[Frame | None]] = {}
        self._confirming: list[asyncio.Future[bool]] = []
        self._to_confirm: list[asyncio.Future[bool]] = []
        self._confirm_timer: Countdown | None = None
        self._last_error: Exception | None = None
        self._written = self._confirmed = self._echoed = 0

    @classmethod
    async def open(cls, access: NatsAccess, server: Server) -> "Socket":
        """Connect to a server. If a TLS server sends no greeting, try again with the TLS handshake first.

        A server has no way to announce that it is set to `handshake_first`.
        """
        first = server.url in access.handshake_first
        try:
            return await cls._open(access, server, first)
        except Unavailable as error:
            access.handshake_first.discard(server.url)
            if (
                first
                or not isinstance(error, _NoGreeting)
                or not (access.tls or server.url.startswith("tls:"))
            ):
                raise
        socket = await cls._open(access, server, True)
        access.handshake_first.add(server.url)
        return socket

    @classmethod
    async def _open(cls, access: NatsAccess, server: Server, handshake_first: bool) -> "Socket":
        socket, address = cls(), address_of(server.url)
        try:
            await socket._connect(access, server, handshake_first)
        except BaseException as error:
            await socket.aclose()
            if isinstance(error, Refused) or not isinstance(error, Exception):
                raise
            cause = socket._last_error or error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise Refused(f"the TLS certificate of NATS at {address} is not trusted") from None
            if "authorization" in str(cause).lower():
                raise Refused(f"NATS at {address} refused the credentials") from None
            reason = str(cause).removeprefix("nats: ") or "no answer"
            kind = _NoGreeting if socket._nats.ungreeted else Unavailable
            raise kind(f"can't reach NATS at {address}: {reason}") from None
        return socket

    async def _connect(self, access: NatsAccess, server: Server, handshake_first: bool) -> None:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            await self._nats.connect(
                [address_of(server.url)],
                name="aw-serve",
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=2,
                max_outstanding_pings=3,
                pending_size=0,
                error_cb=self._on_error,
                tls=access.tls,
                tls_hostname=server.tls_name,
                tls_handshake_first=handshake_first,
                **credentials(access, server.url),
            )
            await self._nats.flush()  # The account's own INFO comes before this answer.
        self._nats.when_lost(self.drop)
        self._server = server
        self._inbox = self._nats.new_inbox().encode()
        await self.subscribe(f"{self._inbox.decode()}.*", self._on_inbox)
        self._echo = self.listen(self._on_echo)

    @property
    def max_payload(self) -> int:
        return self._nats.max_payload

    @property
    def server_version(self) -> tuple[int, int]:
        version = self._nats.connected_server_version
        return version.major, version.minor

    @property
    def discovered(self) -> list[Server]:
        return self._nats.peers(self._server)

    async def subscribe(self, subject: str, handler: Callable[[Frame], None], queue: str = "") -> int:
        try:
            sid = await self._nats.add_subscription(subject, queue)
        except errors.Error as error:
            raise Unavailable("the connection to NATS was lost") from error
        self._handlers[sid] = handler
        return sid

    def unsubscribe(self, sid: int) -> None:
        """End a subscription. Messages already on their way still reach the handler, until `forget` is called."""
        if not self.closed.is_set():
            self._nats.remove_subscription(sid)

    def forget(self, sid: int) -> None:
        self._handlers.pop(sid, None)

    def new_inbox(self) -> str:
        return self._nats.new_inbox()

    def listen(self, handler: Callable[[Frame], None], asked: bytes = b"") -> bytes:
        """Return a new inbox subject, whose messages go to `handler` until `stop_listening` is called.

        If the server denies a publish to the subject `asked`, the handler gets a frame whose status is DENIED.
        """
        subject = b"%b.%d" % (self._inbox, next(self._numbers))
        self._listeners[subject] = handler
        if asked:
            self._asked[subject] = asked.lower()
        return subject

    def stop_listening(self, subject: bytes) -> None:
        self._listeners.pop(subject, None)
        self._asked.pop(subject, None)

    def send(self, subject: bytes, body: bytes = b"", head: bytes = b"", reply: bytes = b"") -> bool:
        """Publish a message. Return False if it is over `max_payload`, since the server would close the connection."""
        fits = len(head) + len(body) <= self._nats.max_payload
        if fits and not self.closed.is_set():
            self._nats.write(command := publish_command(subject, reply, head, body))
            self._written += len(command)
            if not self._confirming and self.congested:
                self.confirm()
        return fits

    @property
    def congested(self) -> bool:
        return self._written - self._confirmed > MAX_UNCONFIRMED and not self.closed.is_set()

    async def drain(self) -> None:
        """Wait until the connection isn't congested. Call this before sending anything that may be large."""
        while self.congested:
            await self.confirm()

    async def may_publish(self, subject: bytes, body: bytes) -> bool:
        """Publish `body`, and return whether the server permitted it."""
        denials: list[Frame] = []
        inbox = self.listen(denials.append, subject)
        try:
            self.send(subject, body)
            await self.confirm()
        finally:
            self.stop_listening(inbox)
        return not denials

    async def request(self, subject: bytes, body: bytes = b"", head: bytes = b"") -> Frame:
        await self.drain()
        answer: asyncio.Future[Frame | None] = self._loop.create_future()
        inbox = self.listen(lambda frame: None if answer.done() else answer.set_result(frame), subject)
        self._requests[inbox] = answer
        try:
            if not self.send(subject, body, head, inbox):
                raise TooLarge("the message is over the server's max_payload")
            async with patience(REQUEST_TIMEOUT):
                frame = None if self.closed.is_set() else await answer
        except TimeoutError:
            raise Unavailable(f"NATS gave no answer to {subject.decode()} in {REQUEST_TIMEOUT} s") from None
        finally:
            self.stop_listening(inbox)
            del self._requests[inbox]
        if frame is None:
            raise Unavailable("the connection to NATS was lost")
        if frame.status == b"503":
            raise NoResponders(f"nothing answers {subject.decode()}")
        if frame.status == DENIED:
            raise Denied(f"NATS denies publishing to {subject.decode()}")
        return frame

    def confirm(self) -> asyncio.Future[bool]:
        """Return a future that says whether the server has received everything sent so far.

        The socket sends itself a message, which can't overtake earlier messages as a PING can. Callers that ask while
        such a message is on its way share the next one.
        """
        confirmed: asyncio.Future[bool] = self._loop.create_future()
        if self.closed.is_set():
            confirmed.set_result(False)
            return confirmed
        self._to_confirm.append(confirmed)
        if not self._confirming:
            self._send_echo()
        return confirmed

    def drop(self) -> None:
        """Treat the connection as lost."""
        self.closed.set()
        self._settle(self._confirming + self._to_confirm, False)
        for answer in self._requests.values():
            if not answer.done():
                answer.set_result(None)

    async def aclose(self) -> None:
        self.drop()
        with suppress(Exception):
            await asyncio.wait_for(self._nats.close(), 1)

    def _send_echo(self) -> None:
        self._confirming, self._to_confirm = self._to_confirm, []
        self._confirm_timer = Countdown(CONFIRM_TIMEOUT, self.drop)
        self._echoed = self._written
        self.send(self._echo)

    def _on_echo(self, _: Frame) -> None:
        self._confirmed = self._echoed
        self._settle(self._confirming, True)
        self._confirming = []
        if self._to_confirm:
            self._send_echo()
        elif self.congested:
            self.confirm()

    def _settle(self, waiting: list[asyncio.Future[bool]], confirmed: bool) -> None:
        if self._confirm_timer:
            self._confirm_timer.cancel()
        for future in waiting:
            if not future.done():
                future.set_result(confirmed)

    def _on_frame(self, sid: int, frame: Frame) -> None:
        if handler := self._handlers.get(sid):
            try:
                handler(frame)
            except Exception as error:
                log.error("message dropped", error=type(error).__name__)

    def _on_inbox(self, frame: Frame) -> None:
        if listener := self._listeners.get(frame.subject):
            listener(frame)

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if "permissions violation" not in (text := str(error)):
            return
        # nats-py puts the error, and so the subject, in lower case.
        denied = found[1].encode() if (found := _VIOLATION.search(text)) else b""
        askers = [inbox for inbox, asked in self._asked.items() if asked == denied]
        for inbox in askers:
            self._on_inbox(Frame(inbox, b"", b"NATS/1.0 %b\r\n\r\n" % DENIED, b""))
        if not askers:
            log.error("NATS denied a permission", error=text)
            self.on_denied(denied)
