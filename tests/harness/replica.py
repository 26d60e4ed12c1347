"""A real `aw-serve` process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp

from tests.harness.forked import Forked
from tests.harness.waiting import until

AW_SERVE = str(Path(sys.executable).with_name("aw-serve"))
_OURS = ("AW_SERVE_", "GREENTIC_", "OPENAI_", "ANTHROPIC_", "OTEL_", "PYTHONDONTWRITEBYTECODE")


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}


class Replica:
    """It is forked, unless it has a `command`, or a variable that Python reads at its start."""

    def __init__(self, env, log_path, command=None, args=()):
        self.log_path, fresh = log_path, command or any(name.startswith("PYTHON") for name in env)
        with open(log_path, "ab") as log:
            env = clean_environment() | {"AW_SERVE_HTTP": "127.0.0.1:0"} | env
            if fresh:
                self.process = subprocess.Popen(command or [AW_SERVE, *args], env=env, stdout=log, stderr=log)
            else:
                self.process = Forked([*args], env, log_path, log_path)
        self.pid, self.name = self.process.pid, log_path.stem

    @property
    def text(self):
        return self.log_path.read_text()

    def lines(self):
        return [json.loads(line) for line in self.text.split("\n")[:-1] if line.startswith("{")]

    def logged(self, event, **fields):
        return [line for line in self.lines() if line["event"] == event and fields.items() <= line.items()]

    async def get(self, path):
        await until(lambda: self.logged("listening") or self.process.poll() is not None)
        assert self.process.poll() is None, self.text
        url = f"http://{self.logged('listening')[0]['http']}{path}"
        async with aiohttp.ClientSession() as http, http.get(url) as response:
            return response.status, await response.text()

    async def is_ready(self):
        return (await self.get("/readyz"))[0] == 200

    async def caught_up(self):
        """After a stall: return once it has gone on with all that it had in hand."""
        for _ in range(3):
            await self.get("/healthz")

    async def ready(self):
        await until(self.is_ready)
        return self

    async def metric(self, sample):
        lines = (await self.get("/metrics"))[1].splitlines()
        return next((float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{sample} ")), 0)

    async def reaches(self, sample, value):
        async def reached():
            return await self.metric(sample) >= value

        await until(reached)

    async def says(self, fault):
        """Wait until `/readyz` names it."""

        async def said():
            status, text = await self.get("/readyz")
            return status == 503 and fault in text

        await until(said)

    def signal(self, number):
        self.process.send_signal(number)

    async def exited(self):
        await until(lambda: self.process.poll() is not None, 90)
        return self.process.returncode

    async def terminate(self):
        self.signal(signal.SIGTERM)
        return await self.exited()

    def kill(self):
        self.process.kill()
        self.process.wait()
