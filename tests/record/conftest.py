import pytest

from tests.harness.console import Console
from tests.harness.shop import Shop


@pytest.fixture
def shop(world, database_url):
    return Shop(world, database_url)


@pytest.fixture
async def console(shop):
    console = Console(shop.world)
    async with console.http:
        await shop.world.start()
        yield await console.start()
