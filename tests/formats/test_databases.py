"""Each version of the database's schema opens, whole, in this release."""

import json
import zlib
from base64 import b64decode
from pathlib import Path

import psycopg
import pytest

from aw_serve.record.migrate import VERSION
from tests.harness.shop import Shop, asked


def restore(url, dump):
    if url.startswith("sqlite"):
        Path(url.removeprefix("sqlite:///")).write_bytes(zlib.decompress(b64decode(dump)))
    else:
        with psycopg.connect(url) as connection:
            connection.execute(dump)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_a_stored_database_is_read_searched_and_carried_on(world, database_url, version):
    samples = json.loads((Path(__file__).parent / f"database-v{version}.json").read_text())
    sample = samples[database_url.partition(":")[0]]
    restore(database_url, "\n".join(sample["dump"]))
    shop = Shop(world, database_url)
    await world.start(keep_days=36_500)

    found = json.loads((await world.cli("runs", "list", "-q", "refund", "--user-id", "ann", "--json"))[1])
    assert "Bea" in (await world.cli("runs", "show", found[-1]["run_id"]))[1]
    assert (await world.cli("runs", "replay", found[-1]["run_id"]))[0] == 0
    given = json.loads((await world.cli("runs", "prompt", found[-1]["run_id"], "--step", "1", "--json"))[1])
    assert [given["messages"][place]["content"] for place in (0, -1)] == ["Where is my parcel?", "Refund it."]
    assert "Quick." in (await world.cli("export", "--session", "s"))[1]
    assert "refused" in (await world.cli("runs", "list", "--outcome", "agent_not_found"))[1]
    assert (await world.ask("payer", session="s", id="order-1")).body == sample["paid"]
    assert (await world.ask("payer", session="forgotten", id="order-2")).code == "cancelled"
    last = await world.ask("talk", "Thanks.", session="s")
    assert asked(last) == ["Where is my parcel?", "Refund it.", "And the postage.", "Thanks."]
    recalled = (await world.ask("recaller", session="notes", user_id="ann")).output["reply"]
    assert ("A-1001" in recalled, "Likes tea." in recalled, world.effects("refund")) == (True, True, [])
    await shop.recorded()
    assert shop.rows("SELECT count(*) FROM runs") == [(11,)]
