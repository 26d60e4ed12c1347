"""OpenAI's Responses, without the dearest step of its SDK."""

from functools import cached_property
from typing import Any

from openai import AsyncOpenAI
from openai.resources.responses import AsyncResponses


class PlainResponses(AsyncResponses):
    """The SDK walks each item of a history against its type hints, which is a third of a turn's CPU.

    Pydantic AI's items are plain JSON already, and `extra_body` is sent as it is.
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
