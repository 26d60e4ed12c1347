import uuid
from contextlib import aclosing

from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from tests.harness.waiting import until


async def test_a_name_keeps_its_first_value_until_that_expires(access):
    async with aclosing(Ledger(access, Lifetimes(2, 60, 60), uuid.uuid4().hex)) as ledger:
        assert [await ledger.bind("a", value, 60) for value in ("ann", "bob")] == ["ann", "ann"]
        assert (await ledger.bind("b", "bob", 60), await ledger.bind("a", "ann", 0.05)) == ("bob", "ann")

        async def is_free():
            return await ledger.bind("a", "bob", 60) == "bob"

        await until(is_free)
