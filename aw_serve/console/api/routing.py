"""What the API's routes have in common."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.security import HTTPBearer

from aw_bridge import Response as Outcome
from aw_serve.console import schemas
from aw_serve.console.problems import Problem
from aw_serve.console.query import check_query
from aw_serve.console.streams.reader import EVENT_ID
from aw_serve.console.streams.sse import MEDIA_TYPE, as_json
from aw_serve.console.users import User

_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Failure, "description": "Nothing was done."},
    "503": {"model": schemas.Failure, "description": "NATS, Redis or the database is away. Try again."},
    "504": {"model": schemas.Failure, "description": "No replica answered. It may yet be carried out."},
}
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {MEDIA_TYPE: {}}}}

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=1024, pattern=r"^[ -~]*$")]
LastEventId = Annotated[str | None, Header(alias="Last-Event-ID", pattern=EVENT_ID)]
Limit = Annotated[int, Query(ge=1, le=200)]


def new_router(*, needs_token: bool = True, own_errors: bool = False) -> APIRouter:
    """With `own_errors`, failures are in another protocol's form."""
    bearer = [Depends(HTTPBearer(auto_error=False))] if needs_token else []
    failures = (
        {status: {"description": each["description"]} for status, each in _FAILURES.items()}
        if own_errors
        else _FAILURES
    )
    return APIRouter(
        prefix="/v1",
        responses=failures,
        dependencies=[*bearer, Depends(check_query)],
    )


def scope_of(user: User, body: schemas.Scoped, tenant: str | None, env: str | None) -> tuple[str, str]:
    for name, in_query in (("tenant", tenant), ("env", env)):
        if in_query and getattr(body, name) not in (None, in_query):
            raise Problem(422, f"{name}: the body and the query differ.")
    return user.scope(body.tenant or tenant, body.env or env)


def answer(outcome: Outcome) -> Response:
    return with_digits(outcome.model_dump(exclude_unset=True))


def with_digits(body: object) -> Response:
    """Return JSON with numbers as they were written. FastAPI's encoder would round a call's arguments."""
    return Response(as_json(body), media_type="application/json")
