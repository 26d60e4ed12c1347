"""CPU for a realistic streamed turn: through the whole service, and through other clients alone."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from bench import workload
from bench.rig import HERE, Rig, peers_python, ratios, rig

CALLERS, ROUNDS = 8, 9
PACED_CALLERS = 32
CLIENT_ENV = {"DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}
BASELINES = {
    "chat": ("sdk", "OpenAI's SDK alone"),
    "responses": ("responses", "pydantic_ai.direct alone, Responses"),
    "anthropic": ("anthropic", "pydantic_ai.direct alone, Anthropic"),
}
OURS = {"chat": "aw-serve", "responses": "aw-serve, Responses", "anthropic": "aw-serve, Anthropic"}
TOOLS = f'''
from aw_runtime import tool

def make():
    async def look_up(order: str, in_full: bool = False) -> dict:
        """{workload.DESCRIPTION}

        Args:
            order: Its number.
        """
        return {workload.RESULT}
    return tool(effect="read")(look_up)

globals().update((name, make()) for name in {workload.TOOL_NAMES})
'''


async def realistic(scale: float) -> dict[str, float]:
    """CPU for a turn whose tokens come as fast as the provider can write them. Rounds alternate between clients."""
    count, cpu, redis = max(CALLERS, int(96 * scale)), defaultdict(list), []
    async with AsyncExitStack() as stack:
        bench, url = await _start(stack)
        others = {name: _client(stack, client, f"{url}/burst") for client, name in BASELINES.values()}
        others["Pydantic AI's Agent"] = _client(stack, "agent", f"{url}/burst")
        for api in OURS:
            await _fill(bench, f"{api}-burst", api, CALLERS, scale)
        for _ in range(max(1, int(ROUNDS * scale))):
            for api, name in OURS.items():
                sample = await bench.load(
                    f"{api}-burst", count, CALLERS, turns=10**6, sessions=api, stream=True
                )
                cpu[name].append(sample.cpu)
                redis.append(sample.redis_cpu)
                cpu[BASELINES[api][1]].append(others[BASELINES[api][1]](count, CALLERS))
            cpu["Pydantic AI's Agent"].append(others["Pydantic AI's Agent"](count, CALLERS))
    figures = {f"CPU, realistic: {name} (ms)": median(samples) / 1000 for name, samples in cpu.items()}
    figures["Redis CPU, realistic (µs)"] = median(redis)
    return figures | _ratios(cpu, "")


async def paced(scale: float) -> dict[str, float]:
    """CPU and latency for a turn with a token every 10 ms, so that each token arrives alone. The record is on."""
    cpu, callers = defaultdict(list), max(1, int(PACED_CALLERS * scale))
    async with AsyncExitStack() as stack:
        bench, url = await _start(stack, database=True)
        for api, name in OURS.items():
            other = _client(stack, BASELINES[api][0], f"{url}/paced")
            await _fill(bench, f"{api}-burst", api, callers, scale)
            for _ in range(max(1, int(5 * scale))):
                sample = await bench.load(
                    f"{api}-paced", callers, callers, turns=10**6, sessions=api, stream=True
                )
                cpu[name].append(sample.cpu)
                cpu[BASELINES[api][1]].append(other(callers, callers))
        figures = {f"CPU, paced: {name} (ms)": median(samples) / 1000 for name, samples in cpu.items()}
        figures |= _ratios(cpu, ", paced")
        for api, name in OURS.items():
            answers = [await _lags(bench, f"{api}-timed") for _ in range(max(2, int(4 * scale)))]
            figures[f"An answer's first token, provider to caller: {name} (ms)"] = median(
                lags[0] for lags in answers
            )
            figures["... any token, p99 (ms), " + api] = quantiles(
                [lag for lags in answers for lag in lags], n=100
            )[-1]
    return figures


async def record(scale: float) -> dict[str, float]:
    """What a record in SQLite adds to the realistic turn. Rounds alternate between a replica with one and without."""
    count, cpu, latency = max(CALLERS, int(400 * scale)), defaultdict(list), defaultdict(list)
    async with AsyncExitStack() as stack:
        rigs = {kept: (await _start(stack, database=kept))[0] for kept in (False, True)}
        for bench in rigs.values():
            await _fill(bench, "chat-burst", "chat", CALLERS, scale)
        for _ in range(max(1, int(5 * scale))):
            for kept, bench in rigs.items():
                load = partial(bench.load, "chat-burst", turns=10**6, sessions="chat", stream=True)
                cpu[kept].append((await load(count, CALLERS)).cpu)
                latency[kept].append((await load(max(1, count // 8), 1)).p50_ms)
    return {
        "CPU with a record, against none": median(ratios(cpu[True], cpu[False])),
        "A lone turn's latency with a record, against none": median(ratios(latency[True], latency[False])),
    }


async def langgraph(scale: float) -> dict[str, float]:
    async with AsyncExitStack() as stack:
        url = (await stack.enter_async_context(rig())).start_helper("streamer")
        other = _client(stack, "langgraph", f"{url}/burst", peers_python())
        samples = [other(max(CALLERS, int(48 * scale)), CALLERS) for _ in range(5)]
    return {"CPU, realistic: LangGraph (ms)": median(samples) / 1000}


def _ratios(cpu: dict[str, list[float]], case: str) -> dict[str, float]:
    figures = {}
    for api, name in OURS.items():
        rounds = ratios(cpu[name], cpu[BASELINES[api][1]])
        figures[f"Against {BASELINES[api][1]}{case}"] = median(rounds)
        figures[f"... {api}{case}, highest round"] = max(rounds)
    return figures


async def _start(stack: AsyncExitStack, *, database: bool = False) -> tuple[Rig, str]:
    bench = await stack.enter_async_context(rig())
    url = bench.start_helper("streamer")
    (pack := bench.folder / "pack").mkdir()
    (pack / "tools.py").write_text(TOOLS)
    for api, model in workload.MODELS.items():
        for pace in ("burst", "paced", "timed"):
            provider, version = ("anthropic", "") if api == "anthropic" else ("openai", "/v1")
            llm = {"provider": provider, "model": model, "base_url": f"{url}/{pace}{version}"}
            agent = {"system_prompt": workload.SYSTEM_PROMPT, "llm": llm, "tools": workload.TOOL_NAMES}
            (pack / f"{api}-{pace}.json").write_text(json.dumps(agent))
    env = {"AW_SERVE_DATABASE_URL": f"sqlite:///{bench.folder}/record.db"} if database else {}
    await bench.start(AW_SERVE_PACKS=str(pack), GREENTIC_AW_WARM_PACKS="*", **env).ready()
    return bench, url


async def _fill(bench: Rig, agent: str, sessions: str, callers: int, scale: float) -> None:
    """Give each caller's session its history."""
    turns = max(1, int(workload.EARLIER_TURNS * min(1, scale * 10)))
    await bench.load(agent, turns * callers, callers, turns=10**6, sessions=sessions, stream=True)


async def _lags(bench: Rig, agent: str) -> list[float]:
    """Each token's delay from the provider to the caller, in ms, by a clock that all processes share."""
    lags = []

    def note(event: bytes) -> None:
        now = time.monotonic_ns()
        lags.extend(
            (now - int(word.partition("-")[0])) / 1e6 for word in json.loads(event).get("text", "").split()
        )

    bench.on_event = note
    await bench.load(agent, 1, 1, stream=True)
    bench.on_event = None
    return lags


def _client(
    stack: AsyncExitStack, name: str, url: str, python: str | Path = sys.executable
) -> Callable[[int, int], float]:
    """Start a client. Returns a function of (turns, turns at once) that gives its CPU for a turn, in µs."""
    command, pipe = [python, "-m", "bench.peers.clients", name, url], subprocess.PIPE
    process = stack.enter_context(
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=HERE.parent, env=CLIENT_ENV)
    )
    stack.callback(process.kill)

    def cost(turns: int, at_once: int) -> float:
        print(turns, at_once, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    cost(CALLERS, CALLERS)
    return cost
