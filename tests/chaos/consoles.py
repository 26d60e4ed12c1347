"""Two consoles, without their HTTP layer, and a listener who keeps dropping one's stream and picking up the other's."""

import asyncio
import itertools
from contextlib import AsyncExitStack, aclosing, suppress

from aw_bridge.protocol.sessions import session_tag
from aw_serve import Settings
from aw_serve.console.backend import Backend
from aw_serve.console.streams.feeds import STORE_FAULTS
from aw_serve.console.streams.following import Follower
from aw_serve.console.users import User
from aw_serve.console.users_file import Users

VIEWER = User("viewer", "viewer", "hash")


class Consoles(AsyncExitStack):
    async def open(self, servers, database_url):
        self._backends = []
        for _ in range(2):
            env = (await servers.route())[0]
            settings = Settings(
                nats_url=env["GREENTIC_EVENTS_NATS_URL"],
                redis_url=env["GREENTIC_AW_REDIS_URL"],
                redis_sentinels=env.get("AW_SERVE_REDIS_SENTINELS", ()),
                database_url=database_url,
            )
            self._backends.append(backend := Backend(settings, Users(None, [VIEWER])))
            self.push_async_callback(_stop, asyncio.create_task(backend.run()))

    async def listen(self, session, events, rng, is_done):
        """Add the session's events to `events`, until `is_done()` at the end of a stream."""
        tag, last_id = session_tag(session.tenant, "default", session.id), None
        for backend in itertools.cycle(rng.sample(self._backends, 2)):
            with suppress(TimeoutError, *STORE_FAULTS):
                batches = Follower(backend, VIEWER, tag, last_id).session()
                async with aclosing(batches), asyncio.timeout(rng.choice((0.05, 0.15, 0.5, 2))):
                    async for batch in batches:
                        is_cut = len(batch) > 1 and rng.random() < 0.3
                        for sent in batch[: rng.randrange(len(batch))] if is_cut else batch:
                            last_id = sent.id
                            events.append(sent.event)
                        if is_cut:
                            break
            if is_done():
                return
            await asyncio.sleep(rng.uniform(0, 0.2))


async def _stop(task):
    while task.cancel():
        await asyncio.wait([task], timeout=0.1)  # nats-py can swallow a cancellation.
