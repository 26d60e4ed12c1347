"""A clock that a test turns, for the scripts in a real Redis and in the embedded one."""

import uuid

from aw_ledger import scripts


class Clock:
    """The scripts read the time from a key. Keys still expire by the true time."""

    def __init__(self, monkeypatch):
        self.now, self._key = 1_800_000_000 * 10**6, f"clock-{uuid.uuid4().hex}"
        real, turned = "redis.call('TIME')", f"redis.call('HMGET', '{self._key}', 's', 'u')"
        sources = {name: source.replace(real, turned) for name, source in scripts.sources().items()}
        assert turned in sources["begin"]
        monkeypatch.setattr(scripts, "sources", lambda: sources)

    async def tick(self, seconds, *ledgers):
        self.now += int(seconds * 10**6)
        seconds, microseconds = divmod(self.now, 10**6)
        for ledger in ledgers:
            await ledger._scripts.command("HSET", self._key, "s", seconds, "u", microseconds)
