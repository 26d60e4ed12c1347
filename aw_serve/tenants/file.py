"""Parses and validates the tenants file."""

from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from aw_ledger.backlog import NO_LIMIT, Table, Terms
from aw_serve.packs.agent_file import TenantName, parse
from aw_serve.packs.fault import PackFault

_STRICT = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
Count = Annotated[int, Field(ge=0, le=10**9)] | None
OrEmpty = BeforeValidator(lambda given: {} if given is None else given)


class Tenant(BaseModel):
    model_config = _STRICT

    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    max_concurrency: Count = None
    requests_per_minute: Count = None
    max_queued: Count = None
    daily_cost_usd: Annotated[float, Field(ge=0)] | None = None

    @property
    def terms(self) -> Terms:
        limits = (self.max_concurrency, self.requests_per_minute, self.max_queued)
        return Terms(self.weight, *(NO_LIMIT if limit is None else limit for limit in limits))


class TenantsFile(BaseModel):
    model_config = _STRICT

    default: Annotated[Tenant, OrEmpty] = Tenant()
    tenants: Annotated[dict[TenantName, Annotated[Tenant, OrEmpty]], OrEmpty] = {}


def read_rules(path: Path, content: bytes) -> tuple[Table, dict[str, float | None]]:
    """Return the tenants' terms, and their daily cost limits by name. Raises PackFault.

    The default cost limit is under the empty name.
    """
    try:
        file = TenantsFile.model_validate(
            parse(path, content, "`default: {}` or `tenants: {NAME: {weight: 2}}`")
        )
    except ValidationError as error:
        spaces = "; replace the file's no-break spaces with plain ones" if "\xa0".encode() in content else ""
        raise PackFault(f"{path}: {_explain(error.errors()[0])}{spaces}") from None
    named = {
        name: file.default.model_copy(update=own.model_dump(exclude_unset=True))
        for name, own in file.tenants.items()
    }
    digest = blake2b(content, digest_size=12).hexdigest()
    table = Table(digest, file.default.terms, {name: tenant.terms for name, tenant in named.items()})
    return table, {name: tenant.daily_cost_usd for name, tenant in {"": file.default, **named}.items()}


def _explain(error: ErrorDetails) -> str:
    where: Any = [str(part)[:128] for part in error["loc"] if part != "[key]"]
    advice = error["msg"].removeprefix("Input ")
    if error["loc"][-1] == "[key]":
        advice = "a tenant's name is 1 to 128 letters, digits, dots, dashes or underscores; quote one like a number"
    elif error["type"] == "extra_forbidden":
        known = (TenantsFile if len(where) == 1 else Tenant).model_fields
        advice = f"unknown key; the keys here are {', '.join(known)}"
    elif error["type"] == "invalid_key":
        return f"{'.'.join(where[:-1])}: write numbers with no commas in them"
    elif isinstance(error["input"], str) and error["input"].lower() in ("none", "off", "unlimited"):
        advice = "for no limit, write null"
    elif error["type"] in ("model_type", "dict_type"):
        advice = (
            "should be a mapping, such as {weight: 2}"
            if where != ["tenants"]
            else "should map names to terms"
        )
    return f"{'.'.join(where)}: {advice}"
