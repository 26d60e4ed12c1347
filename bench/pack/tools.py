from aw_runtime import tool


@tool(effect="read")
async def find(order: str) -> dict[str, str]:
    """Look an order up."""
    return {"status": "shipped"}


@tool(effect="write")
async def refund(order: str) -> dict[str, str]:
    """Refund an order."""
    return {"status": "refunded"}
