"""What open streams cost a console."""

import asyncio
import resource
import time
from contextlib import AsyncExitStack

import aiohttp

from aw_serve.console.users_file import add_user
from aw_serve.local_servers import free_port
from bench.rig import TIMEOUT_SECONDS, Figures, cpu_seconds, megabytes, rig
from tests.harness.waiting import until

IDLE_SECONDS = 20


async def streams(scale: float) -> Figures:
    """Each stream follows a session of its own, which then has a turn."""
    count, (_, most_files) = max(2, int(2000 * scale)), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    async with rig() as bench, AsyncExitStack() as stack:
        users, address = bench.folder / "users.yaml", f"127.0.0.1:{free_port()}"
        headers = {"Authorization": f"Bearer {add_user(users, 'me', 'caller', [], replace=False)}"}
        record = {"AW_SERVE_DATABASE_URL": f"sqlite:///{bench.folder}/record.db"}
        await bench.start(GREENTIC_AW_WARM_PACKS="default", **record).ready()
        server = bench.start(
            args=["console"], AW_SERVE_CONSOLE=address, AW_SERVE_CONSOLE_USERS=str(users), **record
        )
        await until(lambda: server.logged("console listening"))
        connector = aiohttp.TCPConnector(limit=0)
        http = await stack.enter_async_context(
            aiohttp.ClientSession(
                f"http://{address}", connector=connector, headers=headers, raise_for_status=True
            )
        )
        open_streams = [
            await stack.enter_async_context(http.get("/v1/conversation/events", params={"session": f"s{n}"}))
            for n in range(count)
        ]

        async def hear_a_turn(number: int) -> None:
            async with http.post(
                "/v1/turns", json={"agent": "plain", "text": "Hello.", "session": f"s{number}"}
            ):
                pass
            await open_streams[number].content.readuntil(b"event: response")

        for first in range(0, count, 100):
            await asyncio.wait_for(
                asyncio.gather(*map(hear_a_turn, range(first, min(count, first + 100)))), TIMEOUT_SECONDS
            )
        await asyncio.sleep(IDLE_SECONDS * scale)
        used, began = cpu_seconds(server.pid), time.monotonic()
        await asyncio.sleep(IDLE_SECONDS * scale)
        return {
            f"A console with {count:,} open streams: memory (MB)": megabytes(server.pid),
            "... its share of a core, while they are idle": (cpu_seconds(server.pid) - used)
            / (time.monotonic() - began),
        }
