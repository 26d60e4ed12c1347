"""Listens to a console's Server-Sent Events."""

import asyncio
import json
from contextlib import asynccontextmanager


class Stream:
    """Each event is its data, with its `type` and `id` added."""

    def __init__(self, response):
        self.response, self.events = response, []

    async def _next(self):
        fields = {}
        while line := (await self.response.content.readline(max_line_length=2**24)).decode():
            if line == "\n" and "data" in fields:
                self.events.append(json.loads(fields["data"]) | {"type": fields["event"], "id": fields["id"]})
                return self.events[-1]
            name, _, value = line.rstrip("\n").partition(": ")
            fields[name] = value
        return None

    async def up_to(self, kind):
        """With None, any one event."""
        async with asyncio.timeout(40):
            while event := await self._next():
                if kind in (None, event["type"]):
                    return event
        raise AssertionError(f"the stream ended with no {kind}: {self.events}")

    async def has_said(self, text):
        while not said(self.events).endswith(text):
            await self.up_to("model.delta")

    async def to_end(self):
        async with asyncio.timeout(40):
            while await self._next():
                pass
        return self.events

    @property
    def last_id(self):
        return self.events[-1]["id"]


def said(events):
    """The text that stands, with a bar after each complete answer."""
    done, text = "", ""
    for event in events:
        if event["type"] == "model.completed":
            done += text and f"{text}|"
        text = text + event["text"] if event["type"] == "model.delta" else ""
    return done + text


def kinds(events):
    return [event["type"] for event in events if event["type"] != "model.delta"]


@asynccontextmanager
async def listening(console, path, body=None, *, user="operator", after=None, key=None, token=None, **query):
    headers = {"Accept": "text/event-stream", "Last-Event-ID": after, "Idempotency-Key": key}
    headers["Authorization"] = token and f"Bearer {token}"
    headers = {name: value for name, value in headers.items() if value}
    async with console.open(
        "POST" if body else "GET", path, user, headers, json=body, params=query
    ) as response:
        assert response.ok, await response.text()
        yield Stream(response)
