"""What a model call cost."""

import math
import time
from functools import lru_cache
from typing import NamedTuple

from aw_runtime.core.messages import ModelAnswer
from aw_runtime.core.spec import AgentSpec, Llm


class _Rates(NamedTuple):
    """The prices of a token of each kind, and of a request."""

    fresh: float
    cached: float
    cache_written: float
    out: float
    request: float = 0


def cost_usd(spec: AgentSpec, llm: Llm | None, answer: ModelAnswer) -> float | None:
    """An answer's cost, or None if that is unknown. The agent's `pricing` also covers a fallback with no list price."""
    rates = None
    if llm and llm.provider != "mock" and not (spec.pricing and llm is spec.llm):
        size = max(1, math.ceil(answer.tokens_in / 1000)) * 1000
        rates = _list_rates(llm.provider, llm.model, size, int(time.time() // 1800))
    if rates is None and (own := spec.pricing):
        fresh, cached = own.input_per_mtok, own.cached_input_per_mtok
        return (
            _cost(answer, _Rates(fresh, fresh if cached is None else cached, fresh, own.output_per_mtok))
            / 1e6
        )
    return _cost(answer, rates) if rates else None


def _cost(answer: ModelAnswer, rates: _Rates) -> float:
    return (
        max(0, answer.tokens_in - answer.tokens_cached - answer.tokens_cache_written) * rates.fresh
        + answer.tokens_cached * rates.cached
        + answer.tokens_cache_written * rates.cache_written
        + answer.tokens_out * rates.out
        + rates.request
    )


@lru_cache(maxsize=4096)
def _list_rates(provider: str, model: str, size: int, _half_hour: int) -> _Rates | None:
    """A model's list prices, which may depend on the prompt's size and the time of day."""
    from genai_prices import Usage, calc_price

    provider = "openai" if provider.startswith("openai-") else provider
    try:
        fresh, cached, written = (
            calc_price(Usage(input_tokens=size, output_tokens=1000, **kind), model, provider_id=provider)
            for kind in ({}, {"cache_read_tokens": size}, {"cache_write_tokens": size})
        )
    except LookupError:
        return None
    return _Rates(
        float(fresh.input_price / size),
        float(cached.input_price / size),
        float(written.input_price / size),
        float(fresh.output_price / 1000),
        float(fresh.total_price - fresh.input_price - fresh.output_price),
    )
