"""What a model call cost."""

import math
import time
from functools import lru_cache

from aw_runtime.core.spec import AgentSpec


def cost_usd(spec: AgentSpec, tokens_in: int, tokens_out: int) -> float | None:
    """By the agent's own prices, else by the model's list price. None if there is neither."""
    if spec.pricing:
        return (tokens_in * spec.pricing.input_per_mtok + tokens_out * spec.pricing.output_per_mtok) / 1e6
    if spec.llm is None or spec.llm.provider == "mock":
        return None
    size = max(1, math.ceil(tokens_in / 1000)) * 1000
    rates = _list_rates(spec.llm.provider, spec.llm.model, size, int(time.time() // 1800))
    return tokens_in * rates[0] + tokens_out * rates[1] + rates[2] if rates else None


@lru_cache(maxsize=4096)
def _list_rates(provider: str, model: str, size: int, _half_hour: int) -> tuple[float, float, float] | None:
    """For a token in, a token out and a request. Some depend on the prompt's size, or on the time of day."""
    from genai_prices import Usage, calc_price

    try:
        price = calc_price(Usage(input_tokens=size, output_tokens=1000), model, provider_id=provider)
    except LookupError:
        return None
    fixed = price.total_price - price.input_price - price.output_price
    return float(price.input_price / size), float(price.output_price / 1000), float(fixed)
