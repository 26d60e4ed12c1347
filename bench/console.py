"""How long the console takes to list one tenant's runs, among many."""

import asyncio
import time
from statistics import median

import aiohttp

from aw_serve.console.users_file import add_user
from aw_serve.local_servers import free_port
from bench.rig import TIMEOUT_SECONDS, Figures, Rig, megabytes, rig
from tests.harness.waiting import until

TENANTS = 20
LISTS = {
    "the inbox page": "/inbox",
    "the runs page": "/runs",
    "the overview page": "/overview",
    "/v1/runs": "/v1/runs",
    "... parked": "/v1/runs?state=parked",
    "... running": "/v1/runs?state=running",
    "... ended": "/v1/runs?state=ended",
    "... of an agent that has none": "/v1/runs?agent=none",
    "... of the oldest session": "/v1/runs?session=oldest",
    "/v1/usage": "/v1/usage",
}


async def _fill(bench: Rig, runs: int) -> None:
    """Create the runs, and park one in ten. The tenant `rare` has only the oldest two, and others share the rest."""
    await bench.send("plain", "oldest", tenant="rare")
    await bench.send("approval", tenant="rare")
    for first in range(2, runs, 200):
        answers = [
            bench.send("plain" if number % 10 else "approval", tenant=f"t{number // 10 % TENANTS}")
            for number in range(first, min(runs, first + 200))
        ]
        await asyncio.wait_for(asyncio.gather(*answers), TIMEOUT_SECONDS)


async def console(scale: float) -> Figures:
    """Time the console's lists: the median of 11 requests, for the slower of a busy tenant and an idle one."""
    runs, figures = int(100_000 * scale), {}
    async with rig() as bench, aiohttp.ClientSession(raise_for_status=True) as http:
        users, address = bench.folder / "users.yaml", f"127.0.0.1:{free_port()}"
        tokens = [add_user(users, name, "operator", [name], replace=False) for name in ("t0", "rare")]
        await bench.start(GREENTIC_AW_WARM_PACKS="default").ready()
        await _fill(bench, runs)
        server = bench.start(args=["console"], AW_SERVE_CONSOLE=address, AW_SERVE_CONSOLE_USERS=str(users))
        await until(lambda: server.logged("console listening"))

        async def milliseconds(path: str, token: str) -> float:
            began = time.perf_counter()
            async with http.get(
                f"http://{address}{path}", headers={"Authorization": f"Bearer {token}"}
            ) as page:
                await page.read()
            return (time.perf_counter() - began) * 1000

        for name, path in LISTS.items():
            times = [[await milliseconds(path, token) for _ in range(11)] for token in tokens]
            figures[f"Among {runs:,} runs, one tenant's: {name} (ms)"] = max(map(median, times))
        figures["... the console's memory (MB)"] = megabytes(server.pid)
    return figures
