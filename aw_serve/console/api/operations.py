"""The routes for those who operate the service: usage, status and dead letters."""

from typing import Annotated, Any

from fastapi import Body, Path, Query, Response

from aw_bridge import Response as Outcome
from aw_ledger.usage import USAGE_DAYS
from aw_serve.console import actions, schemas
from aw_serve.console.api.routing import Limit, answer, new_router
from aw_serve.console.auth import (
    Operator,
    Viewer,
)
from aw_serve.console.backend import Connections
from aw_serve.console.schemas import Name
from aw_serve.queries.letters import list_letters, summary_of
from aw_serve.queries.usage import By, sum_usage
from aw_serve.queries.versions import read_versions, version_fields

router = new_router()


@router.get("/usage")
async def get_usage(
    user: Viewer,
    backend: Connections,
    by: By = "tenant",
    days: Annotated[int, Query(ge=1, le=USAGE_DAYS)] = 30,
    tenant: Name | None = None,
) -> list[dict[str, Any]]:
    """Get turns, tokens and cost. `cost_usd` is null if unknown, and `cost_partial` means that it is incomplete."""
    if by == "version":
        return [*map(version_fields, await read_versions(backend.stores, days, user.tenants_in(tenant)))]
    return [used.fields(by) for used in await sum_usage(backend.stores, by, days, user.tenants_in(tenant))]


@router.get("/status")
async def get_status(user: Operator, backend: Connections) -> dict[str, Any]:
    """Get the servers' health and the backlog. The status is 200 even if `nats` or `redis` isn't `ok`."""
    return await backend.status_for(user)


@router.get("/dead-letters")
async def find_dead_letters(
    user: Operator, backend: Connections, tenant: Name | None = None, limit: Limit = 50
) -> list[dict[str, Any]]:
    """List dead letters, newest first."""
    return [*map(summary_of, await list_letters(await backend.letters(), limit, user.tenants_in(tenant)))]


@router.post("/dead-letters/{number}/retry", response_model=Outcome)
async def retry_dead_letter(
    user: Operator,
    backend: Connections,
    number: Annotated[int, Path(ge=1, lt=2**53)],
    given: Annotated[schemas.Retry, Body(default_factory=schemas.Retry)],
) -> Response:
    """Send a dead letter again, and get its response. The letter is deleted unless the response is retryable.

    It needs `{"force": true}` if it may repeat a write.
    """
    return answer(await actions.retry(backend, user, number, force=given.force))
