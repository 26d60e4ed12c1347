"""Records what this release keeps in each database: python -m tests.formats.record_database VERSION

Run it once, in the commit that adds a migration. Never change a file that it has written.
"""

import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from base64 import b64encode
from contextlib import closing
from pathlib import Path

from aw_serve.local_servers import nats_server, redis_server
from tests.harness.databases import new_database, postgres_server, program
from tests.harness.shop import Shop
from tests.harness.world import World


async def fill(world, url):
    """Returns the payment's response."""
    shop = Shop(world, url)
    await world.start()
    await world.ask("front", "Where is my parcel?", session="s", user_id="ann")
    parked = await world.ask("clerk", "Refund it.", session="s", user_id="ann")
    await world.resume(parked, approve=True, by="Bea")
    paid = await world.ask("payer", "And the postage.", session="s", id="order-1", user_id="ann")
    await world.operate("feedback", None, run_id=paid.output["run_id"], score=1, comment="Quick.")
    await world.ask("noter", session="notes")
    await world.ask("saver", session="notes", user_id="ann")
    await world.ask("payer", session="forgotten", id="order-2")
    await world.operate("forget", "forgotten")
    for user in ("cy", "dee"):
        await world.ask("talk", session="shared", user_id=user)
    await world.operate("forget", None, user_id="dee")
    await world.operate("take_over", "notes", by="sam")
    await world.operate("hand_back", "notes", by="sam")
    await world.ask("nobody", session="refused")
    await shop.recorded()
    return paid.body


def dump(url):
    """SQLite's file, compressed and in base64, or PostgreSQL's statements."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            return [b64encode(zlib.compress(connection.serialize(), 9)).decode()]
    lines = subprocess.check_output(
        [program("pg_dump"), "--inserts", "--no-owner", url], text=True
    ).splitlines()
    return [line for line in lines if line and not line.startswith(("--", "\\"))]


async def main(version):
    samples = {}
    with tempfile.TemporaryDirectory() as name, postgres_server() as postgres:
        folder = Path(name)
        urls = {"sqlite": f"sqlite:///{folder}/record.db", "postgresql": new_database(postgres.admin_url)}
        with nats_server(folder) as nats, redis_server(folder) as redis:
            for kind, url in urls.items():
                (own := folder / kind).mkdir()
                world = await World(nats.url, redis.url, own).open()
                paid = await fill(world, url)
                await world.close()
                samples[kind] = {"paid": paid, "dump": dump(url)}
    (Path(__file__).parent / f"database-v{version}.json").write_text(json.dumps(samples, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
