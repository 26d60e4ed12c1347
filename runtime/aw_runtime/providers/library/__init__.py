"""Every API but Chat Completions, through `pydantic_ai.direct`."""
