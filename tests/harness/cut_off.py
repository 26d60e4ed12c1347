"""Cuts one replica off from Redis in the middle of a turn."""

from tests.harness.waiting import until


async def cut_off_after_gate(world, replica, proxy, hook):
    """Let the replica's turn go on from its gate with no Redis, while another replica has it.

    The turn waits in the second call to `hook`. Redis is back when this returns, so the replica could then store a
    failure, if it had made one of its next ledger call.
    """
    await world.running(hook, 2)
    await world.start()
    proxy.close()
    await until(lambda: replica.logged("leaving requests to replicas that can reach Redis"))
    world.open_gate()
    await until(lambda: len(world.effects(hook, "end")) >= 2)
    # A few failed calls later, the turn's own call has failed too.
    errors = await replica.metric("aw_ledger_errors_total")
    await replica.reaches("aw_ledger_errors_total", errors + 3)
    proxy.open = True
