"""A support desk whose calls need particular people, and a receiver for its notifications."""

import asyncio
import json
import shutil
from base64 import b64encode
from pathlib import Path

from aiohttp import web
from standardwebhooks import Webhook

from tests.harness import desk
from tests.harness.waiting import until

TOOLS_FILE = Path(__file__).with_name("support_tools.py")
RECORDED = ("large", "small", "greeter")
"""The agents of the records in `tests/formats`."""
TOOLS = ["find", "refund", "export", "sleep", "payout", "move", "ship"]
HOOK_SECRET = "whsec_" + b64encode(b"a secret of at least 24 bytes").decode()
ANN, BOB, SAM = (
    {"by": by, "groups": [group]}
    for by, group in [("ann", "finance"), ("bob", "finance"), ("sam", "support")]
)


def calling(*calls, **settings):
    """An agent that makes these calls, each a name and its arguments, in one answer."""
    script = [{"tool_calls": [{"name": name, "args": args} for name, args in calls]}, "Done."]
    return desk.agent(tools=TOOLS, **settings) | {"llm": {"provider": "mock", "script": script}}


def paying(*amounts, **settings):
    return calling(*(("payout", {"amount": amount}) for amount in amounts), **settings)


PARCEL = {
    "to": {"street": "Elm Street", "note": "Ring twice"},
    "lines": [{"sku": "tea", "kilos": 2}, {"sku": "kettle", "kilos": 3}],
    "on": "2030-01-02",
}
AGENTS = {
    "small": paying(50),
    "medium": paying(500),
    "large": paying(5000),
    "clerk": desk.agent(150),
    "mover": calling(("move", {"street": "Elm"})),
    "shipper": calling(("ship", PARCEL)),
    "greeter": calling(("transfer_to_human", {"summary": "Wants a person."}), human_handoff=True),
}


def open_support(world, **agents):
    desk.open_desk(world, **AGENTS | agents)
    pack = world.folder / "packs" / "own"
    shutil.copy(desk.TOOLS, pack / "desk.py")
    shutil.copy(TOOLS_FILE, pack / "tools.py")


def notify(world, *receivers):
    (path := world.folder / "notify.yaml").write_text(json.dumps(receivers))
    world.configure(notify=path, console_url="https://console.example", HOOK_SECRET=HOOK_SECRET)


class Receiver:
    """Takes what Standard Webhooks' own verifier accepts. At /plain it takes any JSON, as from Apprise."""

    def __init__(self):
        self.taken, self.attempts, self.status, self.is_slow = [], [], 204, False

    def entry(self, *events, **more):
        return (
            {"url": f"{self.url}/hook", "secret_env": "HOOK_SECRET"}
            | ({"events": events} if events else {})
            | more
        )

    async def hears(self, kind, count=1):
        def heard():
            found = [each for each in self.taken if each["type"] == kind]
            return len(found) >= count and found[count - 1]

        return await until(heard)

    async def _take(self, request):
        body = await request.read()
        fields = (
            json.loads(body)
            if request.path == "/plain"
            else Webhook(HOOK_SECRET).verify(body, request.headers)
        )
        self.attempts.append(request.headers.get("webhook-id"))
        if self.is_slow:
            await asyncio.Event().wait()
        if self.status < 300:
            self.taken.append(fields)
        return web.Response(status=self.status, headers={"Location": "/plain"})

    async def __aenter__(self):
        (app := web.Application()).router.add_post("/{path}", self._take)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
