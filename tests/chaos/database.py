"""A real PostgreSQL behind a proxy, and the faults that befall it. Each fault returns once it has healed."""

import asyncio
from contextlib import AsyncExitStack

from tests.harness.databases import new_database, postgres_server, sql
from tests.harness.proxy import Proxy


class Database(AsyncExitStack):
    async def open(self):
        self._server = self.enter_context(postgres_server())
        self._direct_url = new_database(self._server.admin_url)
        self._name = self._direct_url.rpartition("/")[2]
        self._proxy = await self.enter_async_context(Proxy(f"postgresql://127.0.0.1:{self._server.port}"))
        self.url = self._direct_url.replace(f":{self._server.port}/", f":{self._proxy.port}/")
        return self

    def rows(self, query):
        return sql(self._direct_url, query)

    async def suffer(self, fault, rng):
        seconds = rng.uniform(0.5, 6)
        if fault == "database_away":
            await asyncio.to_thread(self._server.stop)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self._server.start)
        elif fault == "database_read_only":
            for setting, pause in (("on", seconds), ("off", 0)):
                sql(
                    self._server.admin_url,
                    f"ALTER DATABASE {self._name} SET default_transaction_read_only = {setting}",
                )
                self._proxy.cut()  # The setting is for new connections.
                await asyncio.sleep(pause)
        else:
            self._proxy.silent = True
            await asyncio.sleep(seconds)
            self._proxy.silent = False
            if fault == "database_answers_lost":
                self._proxy.cut()
