"""How long `eval replay` takes, and its memory, with a model that answers at once over HTTP."""

import asyncio
import json
import os
import shutil
import time

from bench.rig import HERE, TIMEOUT_SECONDS, Figures, rig
from tests.harness.databases import sql
from tests.harness.waiting import until


async def evals(scale: float) -> Figures:
    """Each turn has two model calls and a write, and each session has five turns."""
    count = int(2000 * scale) * 5
    async with rig() as bench:
        (pack := bench.folder / "pack").mkdir()
        shutil.copy(HERE / "pack" / "tools.py", pack)
        llm = {
            "provider": "openai",
            "model": "gpt-4o-mini",
            "base_url": bench.start_helper("provider", "0", "refund") + "/v1",
        }
        (pack / "agent.json").write_text(
            json.dumps({"llm": llm, "system_prompt": "You help. " * 200, "tools": ["find", "refund"]})
        )
        url = f"sqlite:///{bench.folder}/record.db"
        env = {"AW_SERVE_PACKS": str(pack), "AW_SERVE_DATABASE_URL": url, "OPENAI_API_KEY": "none"}
        await bench.start(**env).ready()
        for first in range(0, count, 250):
            answers = [
                bench.send("agent", f"s{number // 5}") for number in range(first, min(count, first + 250))
            ]
            await asyncio.wait_for(asyncio.gather(*answers), TIMEOUT_SECONDS)
        await until(lambda: sql(url, "SELECT count(*) FROM runs") == [(count,)], TIMEOUT_SECONDS)
        began = time.monotonic()
        replay = bench.start(args=["eval", "replay", "--html", str(bench.folder / "report.html")], **env)
        *_, usage = await asyncio.to_thread(os.wait4, replay.pid, 0)
        assert f"{count:,} same" in replay.text, replay.text
    return {
        f"Replaying {count:,} turns (s)": time.monotonic() - began,
        "... its peak memory (MB)": usage.ru_maxrss / 1024,
    }
