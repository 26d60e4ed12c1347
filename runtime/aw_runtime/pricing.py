"""What a model call cost."""

from functools import lru_cache

from aw_runtime.spec import AgentSpec


def cost_usd(spec: AgentSpec, tokens_in: int, tokens_out: int) -> float | None:
    """By the agent's own prices, else by the model's list price. None if there is neither."""
    if spec.pricing:
        return (tokens_in * spec.pricing.input_per_mtok + tokens_out * spec.pricing.output_per_mtok) / 1e6
    if spec.llm and spec.llm.provider != "mock" and _is_listed(spec.llm.provider, spec.llm.model):
        return _list_price(spec.llm.provider, spec.llm.model, tokens_in, tokens_out)
    return None


@lru_cache(maxsize=256)
def _is_listed(provider: str, model: str) -> bool:
    try:
        _list_price(provider, model, 1, 1)
    except LookupError:
        return False
    return True


def _list_price(provider: str, model: str, tokens_in: int, tokens_out: int) -> float:
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=tokens_in, output_tokens=tokens_out)
    return float(calc_price(usage, model, provider_id=provider).total_price)
