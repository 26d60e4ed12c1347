"""A model that makes the calls which the user's message lists, and then says "Done."."""

import json

from aw_runtime import ModelAnswer, ToolCall


def order(*calls):
    return json.dumps(calls)


class Obedient:
    def __init__(self):
        self.requests = []

    async def complete(self, request, on_text):
        self.requests.append(request)
        last = request.messages[-1]
        calls = json.loads(last.content) if last.role == "user" and last.content.startswith("[{") else []
        return ModelAnswer(
            "" if calls else "Done.", [ToolCall("", c["name"], c["args"]) for c in calls], 10, 1
        )
