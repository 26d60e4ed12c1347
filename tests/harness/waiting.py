import asyncio
import inspect
import time


async def until(condition, seconds=40):
    """Return the first true value of the condition, which may be async."""
    give_up_at = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        if time.monotonic() > give_up_at:
            raise AssertionError(f"never true: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.02)
