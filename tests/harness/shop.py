"""A world that has a database, and ways to lose or restore what it has in Redis."""

from tests.harness.databases import sql
from tests.harness.desk import RECORDED, agent, open_desk
from tests.harness.waiting import until


def _memory_agent(name, **args):
    script = [{"tool_calls": [{"name": name, "args": args}]}, {"text": "Done."}]
    return agent(memory={"short_term": True, "long_term": True}) | {
        "llm": {"provider": "mock", "script": script}
    }


AGENTS = {
    "talk": agent(),
    "payer": agent(50),
    "clerk": agent("find", 150),
    "twice": agent(150, 200),
    "front": RECORDED["front"],
    "lead": agent("find"),
    "saver": _memory_agent("save_memory", fact="Likes tea."),
    "adder": _memory_agent("save_memory", fact="Lives in Oslo."),
    "noter": _memory_agent("remember", key="order", value="A-1001"),
    "recaller": _memory_agent("recall", key="order"),
}


class Shop:
    """A world with a database."""

    def __init__(self, world, url, **agents):
        self.world, self.url = world, url
        open_desk(world, **AGENTS | agents)
        world.configure(database_url=url)

    def rows(self, query):
        return sql(self.url, query)

    async def recorded(self):
        """Return once the database has all that has been answered."""
        await self.world.drained()

        async def owes_nothing():
            async with self.world.redis() as redis:
                return not await redis.exists(
                    *(f"{self.world.name}:{{owing.}}:{k}" for k in ("waiting", "taken"))
                )

        await until(owes_nothing)

    async def backup(self):
        async with self.world.redis() as redis:
            return {key: await redis.dump(key) for key in await redis.keys(f"{self.world.name}:*")}

    async def restore(self, backup):
        async with self.world.redis() as redis, redis.pipeline() as all_at_once:
            all_at_once.delete("nothing", *await redis.keys(f"{self.world.name}:*"))
            for key, value in backup.items():
                if value:
                    all_at_once.restore(key, 3_600_000, value)
            await all_at_once.execute()

    async def flush(self):
        """As FLUSHALL would, to this world's keys."""
        await self.recorded()
        await self.restore({})


def asked(answer):
    """The user's messages that the model was shown."""
    return [line.removeprefix("user: ") for line in answer.seen if line.startswith("user: ")]
