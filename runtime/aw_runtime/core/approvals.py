"""Who may approve a call, and how many have to."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal

MAX_APPROVERS = 10


@dataclass(frozen=True, slots=True)
class Approval:
    """`count` different people must approve, each in one of `groups` if there are any, and none the one who asked.

    With `by="customer"`, the user whose run it is confirms instead.
    """

    groups: Sequence[str] = ()
    count: int = 1
    by: Literal["staff", "customer"] = "staff"

    def __post_init__(self) -> None:
        if isinstance(self.groups, str) or not all(isinstance(name, str) and name for name in self.groups):
            raise ValueError('Approval: `groups` is a list of names, as in ["finance"]')
        if type(self.count) is not int or not 1 <= self.count <= MAX_APPROVERS:
            raise ValueError(f"Approval: `count` is a whole number from 1 to {MAX_APPROVERS}")
        if self.by not in ("staff", "customer") or (
            self.by == "customer" and (self.groups or self.count > 1)
        ):
            raise ValueError('Approval: `by` is "staff", or "customer" with no `groups` or `count`')
        object.__setattr__(self, "groups", tuple(self.groups))


@dataclass(frozen=True, slots=True)
class Decider:
    """Who has made a decision."""

    keys: tuple[str, ...] = ()
    """A `person_key` for each name that they go by."""
    groups: tuple[str, ...] = ()
    asked: bool = False
    """This person made the request that is being decided."""
    is_customer: bool = False
    is_staff: bool = True


def person_key(name: str) -> str:
    return blake2b(name.strip().casefold().encode(errors="replace"), digest_size=8).hexdigest()


def why_not(rule: Approval | None, decider: Decider, earlier: Sequence[Decider] = ()) -> str | None:
    """Why that person's decision doesn't count, beside the `earlier` approvals. No rule stands for `approval=True`."""
    if rule and rule.by == "customer":
        return None if decider.is_customer else "Only the customer can confirm this."
    if not decider.is_staff:
        return "This is for the staff to decide."
    if not rule:
        return None
    if not decider.keys:
        return "Say who decides, with `by`."
    if decider.asked:
        return "You made this request, so someone else has to decide."
    if rule.groups and not {*rule.groups} & {*decider.groups}:
        return f"Only a member of {' or '.join(rule.groups)} can decide this."
    if any({*other.keys} & {*decider.keys} for other in earlier):
        return "You have approved this already, and it needs someone else."
    return None
