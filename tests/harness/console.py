"""A real `aw-serve console` process beside a world's replicas, with a user of each role."""

import copy
import hashlib
import json
from dataclasses import dataclass

import aiohttp

from tests.harness.replica import Replica
from tests.harness.waiting import until

USERS = {
    **{role: {"role": role} for role in ("caller", "viewer", "approver", "operator")},
    "acme": {"role": "operator", "tenants": ["acme"]},
}


def token_of(user):
    return f"awc_secret_of_{user}"


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def code(self):
        return self.json["error"]["code"] if "error" in self.json else "ok"

    @property
    def park(self):
        """The route that resumes it, and the field that names it."""
        output = self.json["output"]
        return f"/v1/runs/{output['run_id']}/resume", {"park_id": output["parked"]["id"]}


class Console:
    def __init__(self, world, **in_users_file):
        self.world, self.users_file = world, world.folder / "users.yaml"
        hashed = {name: hashlib.sha256(token_of(name).encode()).hexdigest() for name in USERS}
        users = {name: user | {"token_sha256": hashed[name]} for name, user in USERS.items()}
        self.users_file.write_text(json.dumps({"users": users, **in_users_file}))
        world.configure(console_users=self.users_file, console="127.0.0.1:0")
        self.http = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())

    async def another(self, **settings):
        return await copy.copy(self).start(**settings)

    async def start(self, **settings):
        log = self.world.folder / f"console-{len(self.world.consoles)}.log"
        self.process = process = Replica(self.world._environment(settings), log, args=["console"])
        self.world.consoles.append(process)
        await until(lambda: process.logged("console listening") or process.process.poll() is not None)
        assert process.process.poll() is None, process.text
        self.url = f"http://{process.logged('console listening')[0]['console']}"
        return self

    def open(self, method, path, user="operator", headers=(), **options):
        headers = ({"Authorization": f"Bearer {token_of(user)}"} if user else {}) | dict(headers)
        return self.http.request(method, self.url + path, headers=headers, allow_redirects=False, **options)

    async def request(self, method, path, user="operator", **options):
        async with self.open(method, path, user, **options) as response:
            endless = path.startswith("/v1/conversation/events") and response.ok
            return Answer(response.status, response.headers, "" if endless else await response.text())

    async def get(self, path, user="operator", **query):
        return await self.request("GET", path, user, params=query)

    async def post(self, path, body=None, user="operator", **options):
        return await self.request("POST", path, user, json=body, **options)

    async def turn(self, agent, text="hi", **more):
        return await self.post("/v1/turns", {"agent": agent, "text": text, **more})

    async def runs(self, count, user="operator", **query):
        """Once that many are listed."""

        async def listed():
            runs = (await self.get("/v1/runs", user, **query)).json["runs"]
            return [runs] if len(runs) == count else None

        return (await until(listed))[0]
