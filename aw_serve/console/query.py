"""Checks a request's query."""

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params

from aw_serve.console.problems import Problem


async def check_query(request: Request) -> None:
    """Refuse a parameter that would be ignored, since its sender may take it for a filter."""
    fields = get_flat_params(request.scope["route"].dependant) if request.query_params else ()
    known = {field.alias for field in fields if isinstance(field.field_info, params.Query)}
    for name in request.query_params:
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise Problem(422, f"{name[:64]}: there is no such query parameter. This route takes {takes}.")
        if len(request.query_params.getlist(name)) > 1:
            raise Problem(422, f"{name}: give it only once.")
