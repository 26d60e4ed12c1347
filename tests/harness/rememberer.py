"""A model that knows only what it is shown."""

import asyncio
import re

from aw_runtime import ModelAnswer
from aw_runtime.core.history import tokens


class Rememberer:
    """Both its replies and its summaries list every `FACT-...` in the request."""

    def __init__(self):
        self.sizes, self.summaries = [], []
        self.on_summary = None
        """Returns an answer to give in place of a summary, or "hang"."""

    async def complete(self, request, on_text):
        shown = " ".join(message.content for message in request.messages)
        facts = " ".join(sorted(set(re.findall(r"FACT-\w+", shown))))
        if "You write the summary" not in request.system_prompt:
            self.sizes.append(tokens([message.content for message in request.messages]))
            return ModelAnswer(
                f"I know {facts}." if "?" in request.messages[-1].content else "Noted.", [], 10, 1
            )
        self.summaries.append(shown)
        instead = self.on_summary and self.on_summary()
        if instead == "hang":
            await asyncio.Event().wait()
        return instead or ModelAnswer(f"They said {facts}.", [], 1000, 100)
