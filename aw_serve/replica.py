"""A replica, from its start to its drain."""

import asyncio
import signal
from contextlib import AsyncExitStack, aclosing, suppress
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
from aw_serve.dispatch.broadcast import Broadcaster
from aw_serve.dispatch.commit import Committer, Streams
from aw_serve.dispatch.conclusion import Concluder
from aw_serve.dispatch.dead_letters import DeadLetterKeeper
from aw_serve.dispatch.execute import TurnExecutor
from aw_serve.dispatch.forgetting import Forgetter
from aw_serve.dispatch.handler import Handler
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.operations import Operations
from aw_serve.dispatch.record_check import RecordCheck
from aw_serve.dispatch.refusals import RefusalKeeper
from aw_serve.dispatch.settle import Settler
from aw_serve.dispatch.situation import SituationReader
from aw_serve.dispatch.turns import TurnServer
from aw_serve.notifications.queues import Notifications
from aw_serve.notifications.receivers import read_receivers
from aw_serve.packs.catalog import Catalog
from aw_serve.readiness import Readiness
from aw_serve.record.values import RecordUnavailable, SchemaTooNew
from aw_serve.sessions.recorder import Recorder
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.users import list_earlier_sessions
from aw_serve.sessions.watchdog import Watchdog
from aw_serve.settings import Settings, SettingsError
from aw_serve.sharing.sharing import Sharing
from aw_serve.sources.messages import MessageSource
from aw_serve.sources.timers import TimerSource
from aw_serve.streams.eraser import StreamEraser
from aw_serve.streams.search import StreamSearch
from aw_serve.telemetry import logs
from aw_serve.telemetry.metrics import Metrics
from aw_serve.tenants.tenants import Tenants
from aw_serve.wiring import coexistence, nats_access, open_ledger, open_store, topology

if TYPE_CHECKING:
    from aw_serve.telemetry.tracing import Tracing

log = structlog.get_logger()
_LAST_WORDS_SECONDS = 5
_COUNT_SECONDS = 2
_DATABASE_START_SECONDS = 10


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
            nats_access(settings),
            topology(settings),
            settings.concurrency,
            this_replica(),
            coexistence(settings),
        )
        self._tracing = _tracing() if settings.tracing else None
        self._catalog = Catalog(
            settings.packs,
            settings.warm_packs,
            settings.require_warm,
            (settings.agent_id, settings.reply),
            settings.credentials_dir,
        )
        self._tenants = Tenants(settings.tenants)
        self._metrics = Metrics(self._bridge.slots, self._tenants)
        retry = LedgerRetry(wait=settings.on_ledger_error == "wait", on_error=self._metrics.ledger_errors.inc)
        self._store = open_store(settings, retry, may_migrate=True)
        self._ledger = self._store.ledger
        self._recorder = Recorder(self._ledger, record) if (record := self._store.record) else None
        if recorder := self._recorder:
            self._metrics.record_owed.set_function(lambda: recorder.owing.sessions)
            self._metrics.record_lag.set_function(lambda: recorder.owing.lag_seconds)
        self._uploads = Uploads(
            self._bridge.link,
            topology(settings),
            self._ledger,
            settings.session_ttl_seconds,
            self._catalog.takes_attachments,
        )
        self._sharing = Sharing(self._store, self._bridge, self._tenants, settings.fair)
        announcements, renewer = self._bridge.announcements, self._store.renewer
        announcements.on_cancel, renewer.announce_cancel = renewer.renew_now, announcements.announce_cancel
        self._notifications = Notifications(
            read_receivers(settings.notify), self._store, settings.console_link, self._metrics
        )
        self._notifier = Notifier(
            self._store, self._bridge.outbox, self._notifications, self._metrics, settings.subjects[0]
        )
        self._handler = self._build_handler()
        self._messages = MessageSource(self._handler, settings.dedup, self._ledger.durable)
        self._timers = TimerSource(
            self._store, self._bridge, self._handler, self._notifier, settings.subjects[0]
        )
        self._readiness = Readiness(settings, self._bridge, self._ledger, self._catalog, self._handler)
        self._hurry = asyncio.Event()

    def _build_handler(self) -> Handler:
        settings = self._settings
        store = self._store
        bridge = self._bridge
        sharing = self._sharing
        metrics = self._metrics
        streams = Streams(
            bool(settings.results_stream),
            bool(settings.audit_stream),
            self._notifications.kinds,
            can_send=True,
        )
        committer = Committer(store, streams, self._tenants, [metrics.watch])
        attachments, settler = AttachmentStore(store, bridge.link), Settler(store, sharing.fleet)
        broadcaster = Broadcaster(bridge.link, topology(settings).feeds)
        bridge.announcements.on_watch, store.on_stored = broadcaster.watch, broadcaster.tell_stored
        situations = SituationReader(store, attachments)
        executor = TurnExecutor(store, attachments, self._tenants, metrics, broadcaster)
        turns = TurnServer(
            store,
            bridge,
            sharing,
            self._catalog,
            situations,
            executor,
            settler,
            committer,
            self._notifier,
            RecordCheck(store, self._recorder),
            settings.dedup,
        )
        eraser = StreamEraser(store, bridge.outbox, StreamSearch(topology(settings)))
        forgetter = Forgetter(store, committer, self._notifier, sharing.fleet, self._uploads, eraser)
        operations = Operations(store, sharing, committer, forgetter, self._catalog)
        letters = DeadLetterKeeper(store.ledger, bridge.outbox, self._catalog, self._notifications, metrics)
        refusals = RefusalKeeper(store, self._catalog) if store.record else None
        concluder = Concluder(store, sharing.fleet, self._notifier, letters, eraser, refusals)
        return Handler(store, sharing, turns, operations, settler, concluder, metrics, self._tracing)

    async def run(self, stop: asyncio.Event | None) -> None:
        async with AsyncExitStack() as stack:
            if stop is None:
                stop = asyncio.Event()
                self._catch_signals(stop, stack)
            if self._tracing:
                stack.callback(self._tracing.flush)
            for part in (self._store.stores, self._catalog):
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
                group.start_soon(self._sharing.fleet.run)
                group.start_soon(self._timers.run)
                group.start_soon(self._notifications.run)
                group.start_soon(self._get_ready)
                group.start_soon(self._catalog.keep_up)
                if self._settings.reload:
                    group.start_soon(self._catalog.watch)
                await stop.wait()
                await self._drain()
                await self._timers.finish()
                await self._store.finish()
                if self._recorder:
                    await self._recorder.finish()
                group.cancel_scope.cancel()
        log.info("stopped")

    def _watchdog(self) -> Watchdog:
        """A ledger in memory needs no stand-in: nobody else can take its leases."""
        stand_ins = [self._bridge.stand_in, *([self._keep_leases] if self._ledger.durable else [])]
        return Watchdog(stand_ins, lambda: min(self._settings.lease_seconds, self._bridge.ack_wait))

    async def _keep_leases(self) -> None:
        """This runs in the watchdog's thread, so it has a ledger of its own."""
        async with aclosing(open_ledger(self._settings)) as ledger, anyio.create_task_group() as group:
            group.start_soon(self._store.renewer.stand_in, ledger)
            group.start_soon(self._sharing.fleet.stand_in, ledger.backlog)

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
            await self._bridge.run(self._messages.handle, self._readiness.standing)
        except Refused as error:
            raise SettingsError(f"GREENTIC_EVENTS_NATS_URL: {error}") from None

    async def _get_ready(self) -> None:
        try:
            await self._ledger.health.ping()
            await self._readiness.warn_once()
        except LedgerRefused as error:
            raise SettingsError(f"GREENTIC_AW_REDIS_URL: {error}") from None
        except LedgerUnavailable as error:
            log.warning("waiting for Redis", error=str(error))
        await self._check_record()
        await self._catalog.warm()
        async with anyio.create_task_group() as group:
            if self._recorder:
                group.start_soon(self._recorder.run, self._settings.keep_days)
            group.start_soon(self._readiness.take_requests)
            group.start_soon(self._uploads.keep_sweeping)
            group.start_soon(self._list_earlier_sessions)
            group.start_soon(self._tenants.keep_reloading)
            if self._settings.tenants:
                group.start_soon(self._count_backlog)

    async def _check_record(self) -> None:
        """Open conversations don't need the database, so the replica serves even if that is away or slow."""
        try:
            with anyio.move_on_after(_DATABASE_START_SECONDS):
                if self._store.record:
                    await self._store.record.check()
        except SchemaTooNew as error:
            raise SettingsError(f"AW_SERVE_DATABASE_URL: {error}") from None
        except RecordUnavailable as error:
            log.warning("waiting for the database", error=str(error))

    async def _list_earlier_sessions(self) -> None:
        """This can't wait for a forget, since those sessions' journals expire within a day."""
        while True:
            try:
                return await list_earlier_sessions(self._ledger)
            except LedgerUnavailable:
                await asyncio.sleep(_COUNT_SECONDS)

    async def _count_backlog(self) -> None:
        while True:
            queued = await self._store.retry.try_once(self._ledger.backlog.queued()) or {}
            self._metrics.set_aside = {tenant: found.requests for tenant, found in queued.items()}
            await asyncio.sleep(_COUNT_SECONDS)

    async def _drain(self) -> None:
        self._readiness.drain()
        log.info("draining", seconds=self._settings.drain_seconds)
        waits = [asyncio.create_task(self._settled()), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(waits, timeout=self._settings.drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        for task in waits:
            task.cancel()
        await self._handler.hand_over()
        await self._sharing.fleet.finish()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled(), _LAST_WORDS_SECONDS)

    async def _settled(self) -> None:
        await self._timers.settled()
        await self._bridge.settled()


def _tracing() -> "Tracing":
    try:
        from aw_serve.telemetry.tracing import Tracing
    except ImportError:
        raise SettingsError("AW_SERVE_TRACING: install aw-serve with its `otel` extra") from None
    return Tracing()
