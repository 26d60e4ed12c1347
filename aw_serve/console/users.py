"""Who may use the console, and for what."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from aw_serve.console.problems import Problem

Role = Literal["caller", "viewer", "approver", "operator"]
Right = Literal[
    "run turns",
    "follow chats",
    "read histories",
    "forget",
    "read runs",
    "cancel",
    "oversee",
    "decide",
    "operate",
]

_READING: tuple[Right, ...] = ("follow chats", "read histories", "read runs")
_RIGHTS: dict[Role, Collection[Right]] = {
    "caller": (*_READING, "run turns", "forget", "cancel"),
    "viewer": (*_READING, "oversee"),
    "approver": (*_READING, "oversee", "decide"),
    "operator": get_args(Right),
}
_CUSTOMERS_RIGHTS: Collection[Right] = ("run turns", "follow chats")


def hash_of(token: str) -> str:
    """Hash a token. A token is 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class Customer:
    user_id: str
    digest: str
    """The name under which the stores know the user."""
    env: str
    agents: tuple[str, ...]
    requests_per_minute: int


@dataclass(frozen=True, slots=True)
class User:
    name: str
    role: Role | Literal["customer"]
    token_sha256: str
    tenants: tuple[str, ...] = ()
    """The tenants that the user may see. Empty means all."""
    customer: Customer | None = None
    expires: float = math.inf
    """In seconds since the epoch."""
    groups: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each group's name, and the tenants for which it counts. Empty means all of the user's."""
    aliases: tuple[str, ...] = ()
    """The user's other names, if they have signed on through a provider."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    def groups_in(self, tenant: str) -> list[str]:
        return [name for name, tenants in self.groups if not tenants or tenant in tenants]

    def may(self, right: Right) -> bool:
        return right in (_CUSTOMERS_RIGHTS if self.role == "customer" else _RIGHTS[self.role])

    def scope(self, tenant: str | None, env: str | None) -> tuple[str, str]:
        """The tenant and env of a request that may name neither. Raises a 403 if they aren't the user's."""
        self.check_tenant(tenant := tenant or (self.tenants[0] if len(self.tenants) == 1 else "default"))
        if self.customer and env not in (None, self.customer.env):
            raise Problem(403, "A customer can't choose the env.")
        return tenant, self.customer.env if self.customer else env or "default"

    def sees(self, tenant: str) -> bool:
        return not self.tenants or tenant in self.tenants

    def check(self, right: Right) -> None:
        if not self.may(right):
            *others, last = (role for role, rights in _RIGHTS.items() if right in rights)
            roles = f"{', '.join(others)} or {last}" if others else last
            raise Problem(403, f"That takes the role {roles}, and yours is {self.role}.")

    def check_tenant(self, tenant: str) -> None:
        if not self.sees(tenant):
            raise Problem(403, f"The tenant {tenant} isn't one of yours: {', '.join(self.tenants)}.")

    def tenants_in(self, asked: str | None) -> tuple[str, ...]:
        """Return the tenants by which to filter a list. Empty means all.

        Asking for a tenant that the user can't see gives an impossible name, which matches nothing.
        """
        return self.tenants if not asked else (asked,) if self.sees(asked) else ("(none)",)
