"""Who may use the console, and for what."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from aw_serve.console.problems import Problem

Role = Literal["caller", "viewer", "approver", "operator"]
Right = Literal[
    "run turns", "read histories", "forget", "read runs", "cancel", "oversee", "decide", "operate"
]

_RIGHTS: dict[Role, Collection[Right]] = {
    "caller": ("run turns", "read histories", "forget", "read runs", "cancel"),
    "viewer": ("read runs", "read histories", "oversee"),
    "approver": ("read runs", "read histories", "oversee", "decide"),
    "operator": get_args(Right),
}


def hash_of(token: str) -> str:
    """Hash a token. A token is 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class User:
    name: str
    role: Role
    token_sha256: str
    tenants: tuple[str, ...] = ()
    """The tenants that the user may see. Empty means all."""

    def may(self, right: Right) -> bool:
        return right in _RIGHTS[self.role]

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
