"""One replica, from its start to its drain."""

import asyncio
import signal
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
import structlog

from aw_bridge.connection.errors import Refused
from aw_bridge.worker.bridge import Bridge
from aw_ledger.errors import LedgerRefused, LedgerUnavailable
from aw_runtime.engine.faults import first_of
from aw_runtime.engine.recorder import this_replica
from aw_serve.attachments.store import AttachmentStore
from aw_serve.attachments.uploads import Uploads
from aw_serve.dispatch.commit import Telling
from aw_serve.dispatch.handler import Handler
from aw_serve.dispatch.letters import redact_letter
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.sharing import Sharing
from aw_serve.dispatch.slot_line import SlotLine
from aw_serve.dispatch.timer_source import TimerSource
from aw_serve.packs.catalog import Catalog
from aw_serve.readiness import Readiness
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.watchdog import Watchdog
from aw_serve.settings import Settings, SettingsError
from aw_serve.telemetry import logs
from aw_serve.telemetry.metrics import Metrics
from aw_serve.tenants.tenants import Tenants
from aw_serve.wiring import company, nats_access, open_ledger, open_store, topology

if TYPE_CHECKING:
    from aw_serve.telemetry.tracing import Tracing

log = structlog.get_logger()
_LAST_WORDS_SECONDS = 5
_COUNT_SECONDS = 2


async def serve(settings: Settings | None = None, *, stop: asyncio.Event | None = None) -> None:
    """Answer requests until `stop` is set or, with none given, until SIGTERM or SIGINT. Then drain.

    With no `stop`, SIGHUP reloads the packs.
    Raises SettingsError for a bad setting or for credentials that a server refuses at the start.
    """
    settings = settings or Settings()
    if not structlog.is_configured():
        logs.configure(settings)
    try:
        await Replica(settings).run(stop)
    except BaseExceptionGroup as group:
        error = first_of(group)
        raise error from error.__cause__


class Replica:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._bridge = Bridge(
            nats_access(settings), topology(settings), settings.concurrency, this_replica(), company(settings)
        )
        self._tracing = _tracing() if settings.tracing else None
        self._catalog = Catalog(
            settings.packs,
            settings.warm_packs,
            settings.require_warm,
            (settings.agent_id, settings.reply),
            settings.credentials_dir,
        )
        self._bridge.outbox.redact = partial(redact_letter, self._catalog)
        self._tenants, slots = Tenants(settings.tenants), self._bridge.slots
        self._metrics = Metrics(slots, self._tenants)
        retry = LedgerRetry(wait=settings.on_ledger_error == "wait", on_error=self._metrics.ledger_errors.inc)
        self._store = open_store(settings, retry)
        self._ledger = self._store.ledger
        clock = asyncio.get_running_loop().time
        link, lifetime = self._bridge.link, settings.session_ttl_seconds
        self._uploads = Uploads(
            link, topology(settings), self._ledger, lifetime, self._catalog.takes_attachments
        )
        news, renewer = self._bridge.news, self._store.renewer
        news.on_cancel, renewer.tell_others = renewer.look, news.tell_cancel
        self._sharing = Sharing(self._store, self._tenants, slots, self._bridge.aside, news)
        self._slot_line = SlotLine(slots, self._tenants, settings.fair)
        slots.on_spare = self._on_spare
        notifier = Notifier(self._store, self._bridge, settings.subjects[0])
        self._timers = TimerSource(self._store, self._bridge, notifier, settings.subjects[0])
        self._line_is_next = True
        self._handler = Handler(
            self._store,
            AttachmentStore(self._store, link),
            self._uploads,
            self._bridge,
            self._slot_line,
            self._sharing,
            notifier,
            Telling(bool(settings.results_stream), bool(settings.audit_stream), sends=True),
            self._catalog,
            self._tenants,
            self._metrics,
            self._tracing,
            settings.dedup,
            clock,
        )
        self._readiness = Readiness(settings, self._bridge, self._ledger, self._catalog, self._handler)
        self._hurry = asyncio.Event()

    async def run(self, stop: asyncio.Event | None) -> None:
        async with AsyncExitStack() as stack:
            if stop is None:
                stop = asyncio.Event()
                self._catch_signals(stop, stack)
            if self._tracing:
                stack.callback(self._tracing.flush)
            for part in (self._ledger, self._catalog):
                stack.push_async_callback(part.aclose)
            if self._settings.http != "off":
                from aw_serve.telemetry.health import serving

                await stack.enter_async_context(
                    serving(self._settings.http, self._readiness.faults, self._metrics.registry)
                )
            async with anyio.create_task_group() as group:
                group.start_soon(self._connect)
                group.start_soon(self._store.run)
                group.start_soon(self._watchdog().run)
                group.start_soon(self._sharing.run)
                group.start_soon(self._timers.run)
                group.start_soon(self._get_ready)
                group.start_soon(self._catalog.keep_up)
                if self._settings.reload:
                    group.start_soon(self._catalog.watch)
                await stop.wait()
                await self._drain()
                await self._timers.finish()
                await self._store.finish()
                group.cancel_scope.cancel()
        log.info("stopped")

    def _watchdog(self) -> Watchdog:
        """A ledger in memory needs no stand-in: nobody else can take its leases."""
        stand_ins = [self._bridge.stand_in, *([self._keep_leases] if self._ledger.durable else [])]
        return Watchdog(stand_ins, lambda: min(self._settings.lease_seconds, self._bridge.ack_wait))

    async def _keep_leases(self) -> None:
        """Runs in the watchdog's thread, so it has a ledger of its own."""
        async with aclosing(open_ledger(self._settings)) as ledger, anyio.create_task_group() as group:
            group.start_soon(self._store.renewer.stand_in, ledger)
            group.start_soon(self._sharing.stand_in, ledger.backlog)

    def _on_spare(self) -> None:
        """What waits here, timers included, takes turns with what is set aside."""
        self._line_is_next = not self._line_is_next or not self._sharing.contended
        if self._line_is_next:
            self._slot_line.serve()
        self._sharing.on_spare()

    def _catch_signals(self, stop: asyncio.Event, stack: AsyncExitStack) -> None:
        """A second signal to stop cuts the drain short."""
        loop = asyncio.get_running_loop()

        def leave() -> None:
            (self._hurry if stop.is_set() else stop).set()

        handlers = {signal.SIGTERM: leave, signal.SIGINT: leave, signal.SIGHUP: self._catalog.reload_soon}
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.getsignal(number))
            loop.add_signal_handler(number, handler)
            stack.callback(loop.remove_signal_handler, number)

    async def _connect(self) -> None:
        try:
            await self._bridge.run(self._handler, self._readiness.standing, self._metrics.count_letter)
        except Refused as error:
            raise SettingsError(f"GREENTIC_EVENTS_NATS_URL: {error}") from None

    async def _get_ready(self) -> None:
        try:
            await self._ledger.ping()
            await self._readiness.warn_once()
        except LedgerRefused as error:
            raise SettingsError(f"GREENTIC_AW_REDIS_URL: {error}") from None
        except LedgerUnavailable as error:
            log.warning("waiting for Redis", error=str(error))
        await self._catalog.warm()
        async with anyio.create_task_group() as group:
            group.start_soon(self._readiness.take_requests)
            group.start_soon(self._uploads.keep_sweeping)
            group.start_soon(self._tenants.keep_reloading)
            if self._settings.tenants:
                group.start_soon(self._count_backlog)

    async def _count_backlog(self) -> None:
        while True:
            queued = await self._store.retry.try_once(self._ledger.backlog.queued()) or {}
            self._metrics.set_aside = {tenant: found.requests for tenant, found in queued.items()}
            await asyncio.sleep(_COUNT_SECONDS)

    async def _drain(self) -> None:
        self._readiness.drain()
        log.info("draining", seconds=self._settings.drain_seconds)
        waits = [asyncio.create_task(self._bridge.settled()), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(waits, timeout=self._settings.drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in waits:
            task.cancel()
        await self._handler.hand_over()
        await self._sharing.finish()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._bridge.settled(), _LAST_WORDS_SECONDS)


def _tracing() -> "Tracing":
    try:
        from aw_serve.telemetry.tracing import Tracing
    except ImportError:
        raise SettingsError("AW_SERVE_TRACING: install aw-serve with its `otel` extra") from None
    return Tracing()
