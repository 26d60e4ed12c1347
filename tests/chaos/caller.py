"""Sends requests with nothing but nats-py, and keeps all that it hears."""

import asyncio
import json
import math
import re
import time
from base64 import b64encode
from collections import defaultdict
from contextlib import suppress

import nats
from nats.js.errors import NotFoundError

from aw_serve.dispatch.rules.settle import TOMBSTONE
from tests.chaos.seen import Request, Seen, output_of

_INBOX = "_INBOX.caller"
_CORRELATION_ID = re.compile(rb"Greentic-Correlation-Id: (\w+)")


class Caller:
    def __init__(self, effects_path):
        self._forgets, self._results = defaultdict(list), {}
        self.seen = Seen()
        self.deaf_until = 0
        """While a NATS server is failing, a response may not reach a caller."""
        self.on_body = lambda request, body: None
        self.writes = defaultdict(dict)
        """By run, and then by name."""
        self._effects_path, self._effects_read = effects_path, 0
        self._news = defaultdict(asyncio.Event)

    async def open(self, urls):
        async def ignore(_):
            pass

        self.nc = await nats.connect(
            urls,
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.05,
            connect_timeout=1,
            pending_size=0,
            error_cb=ignore,
        )
        self.js = self.nc.jetstream(timeout=1)
        for subject in ("greentic.agentic.response.v1", _INBOX):
            await self.nc.subscribe(subject, cb=self._hear)
        await self.nc.subscribe("caller.echo", cb=self._echo)
        await self.nc.flush()

    async def send(self, session, what, *, copies=1, headers=(), like=None, **facts):
        """`like` makes it a late duplicate of that request, under a correlation id of its own."""
        request = Request(
            f"d{len(self.seen.requests)}", session, what, original=like and like.dispatch, **facts
        )
        self.seen.requests[request.id] = request
        self._forgets[session] += [request] * (what == "aw.forget")
        dispatch = request.dispatch
        given = {"session_id": session.id, **request.input}
        if request.attaches:
            data = b64encode(f"secret-{dispatch}_file".encode()).decode()
            given["attachments"] = [{"name": "note.txt", "media_type": "text/plain", "data": data}]
        body = {"target": "-", "operation": what, "input": given}
        if request.is_turn:
            body = {
                "target": what,
                "input": given | {"user_text": f"secret-{dispatch}", "dispatch": dispatch},
            }
        headers = {
            "Greentic-Correlation-Id": request.id,
            "Greentic-Dispatch-Id": dispatch,
            "Greentic-Tenant": session.tenant,
            **dict(headers),
        }
        if request.deadline_ms is not None:  # The shared subject would be silent after it.
            body["deadline_ms"], headers["Aw-Reply-To"] = request.deadline_ms, _INBOX
        if request.unawaited:
            body["mode"], headers["Aw-Reply-To"] = "fire_and_forget", _INBOX
        request.message = json.dumps(body).encode(), headers
        for _ in range(copies):
            await self._publish(request)
        return request

    async def answer(self, request):
        """For one that may have been missed, the results stream stands in. Failing that, it asks again."""
        asked_at = request.sent_at
        while not await self.news(request, lambda: request.answers, 1):
            if not asked_at < self.deaf_until < time.monotonic():
                continue
            has_parked = request.outcomes and "parked" in output_of(request.outcomes[0])
            if request.only_reads or request.original or (request.waits and has_parked):
                asked_at = time.monotonic()
                await self._publish(request)
            elif request.outcomes:
                self._note(request, request.answers, request.outcomes[0])
            elif self._is_forgotten(request):  # Its outcome may have been deleted before it was seen.
                self._note(request, request.answers, json.loads(TOMBSTONE))
        return request.answers[0]

    def _is_forgotten(self, request):
        forgets = (each for each in self._forgets[request.session] if each.answers and each.answers[0]["ok"])
        return request.what != "aw.forget" and any(forget.erases(request) for forget in forgets)

    async def news(self, request, condition, seconds=math.inf):
        """The condition's value once it is true, or once the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                while not condition():
                    await self._news[request.id].wait()
        return condition()

    async def follow_outcomes(self):
        async for message in self._follow("outcomes", 0.05):
            request = self.seen.requests[message.headers["Greentic-Correlation-Id"]]
            self._results[message.seq] = request.session
            self._note(request, request.outcomes, json.loads(message.data))

    async def kept_results(self):
        """Those that the results stream still has. Only a session that was forgotten can have lost any."""
        kept = []
        for number in (number for number, session in self._results.items() if self._forgets[session]):
            with suppress(NotFoundError):
                kept.append((await self.js.get_msg("outcomes", number)).data)
        return kept

    async def follow_letters(self):
        async for message in self._follow("greentic-agentic-dead", 0.25):
            if found := _CORRELATION_ID.search(message.data):
                request, summary = (
                    self.seen.requests[found[1].decode()],
                    json.loads(message.data.split(b"\n")[0]),
                )
                request.letter = summary | {"position": message.headers["Nats-Msg-Id"]}
                self._wake(request.id)

    async def _follow(self, stream, pause):
        read = 0
        while True:
            await asyncio.sleep(pause)
            with suppress(nats.errors.Error):
                last = (await self.js.stream_info(stream)).state.last_seq
                while numbers := range(read + 1, min(last, read + 100) + 1):
                    asked = (self.js.get_msg(stream, number) for number in numbers)
                    for message in await asyncio.gather(*asked, return_exceptions=True):
                        if not isinstance(message, Exception):
                            yield message
                        elif not isinstance(message, NotFoundError):  # A forget has deleted it.
                            raise message
                        read += 1

    async def follow_effects(self):
        while True:
            self.read_effects()
            await asyncio.sleep(0.01)

    def read_effects(self):
        with self._effects_path.open("rb") as file:
            file.seek(self._effects_read)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._effects_read += len(line) + 1
            self.seen.effects.append(effect := json.loads(line))
            self.writes[effect["dispatch"]][effect["write"]] = self.writes[effect["run"]][effect["write"]] = (
                effect
            )
            self._wake(effect["dispatch"])

    async def _publish(self, request):
        """Until the stream says that it has it. A publish whose receipt is lost makes one more duplicate."""
        body, headers = request.message
        while True:
            request.copies += self.nc.is_connected
            with suppress(nats.errors.Error):
                return await self.js.publish("greentic.agentic.request.v1", body, headers=headers)
            await asyncio.sleep(0.1)

    async def _echo(self, message):
        await message.respond(b"")

    async def _hear(self, message):
        request = self.seen.requests[message.headers["Greentic-Correlation-Id"]]
        self._note(request, request.answers, json.loads(message.data))

    def _note(self, request, bodies, body):
        bodies.append(body)
        if bodies is request.answers:
            request.last_answered_at = time.monotonic()
            request.answered_at = request.answered_at or request.last_answered_at
        self.on_body(request, body)
        self._wake(request.id)

    def _wake(self, request_id):
        if event := self._news.pop(request_id, None):
            event.set()
