"""A client for OpenAI's Responses API that skips the SDK's slowest step."""

from functools import cached_property
from typing import Any

from openai import AsyncOpenAI
from openai.resources.responses import AsyncResponses


class PlainResponses(AsyncResponses):
    """Passes the history and the tools in `extra_body`, which the SDK sends as it is.

    Otherwise the SDK walks each item against its type hints, which is a third of a turn's CPU. Pydantic AI's
    items are plain JSON already.
    """

    async def create(self, **options: Any) -> Any:
        bulky = {
            name: options.pop(name) for name in ("input", "tools") if isinstance(options.get(name), list)
        }
        options["extra_body"] = bulky | (options.get("extra_body") or {})
        return await super().create(**options)


class OpenAIClient(AsyncOpenAI):
    @cached_property
    def responses(self) -> AsyncResponses:
        return PlainResponses(self)
