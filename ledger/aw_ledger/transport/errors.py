"""Sorts Redis's errors by whom they concern: every session, some, or one."""

import re

from redis import exceptions

from aw_ledger.errors import LedgerDamaged, LedgerRefused, LedgerUnavailable

# Told by their text, since an error inside a script comes wrapped in another.
_FULL = "'maxmemory'"
_READ_ONLY = ("read only replica", "read-only replica")
_SERVER_STATES = {
    **dict.fromkeys(_READ_ONLY, "it is read-only"),
    "Not enough good replicas": "it has fewer replicas than its min-replicas-to-write",
    "MISCONF": "it refuses writes, since it can't save to its disk",
}
_BAD_DATA = ("WRONGTYPE", "not an integer", "user_script:")
_NOT_ABOUT_DATA = ("ACL", "NOPERM", "permission", "can't run this command", "can't access", "cluster")
_NO_SUCH_COMMAND = re.compile(
    r"unknown command|no permissions to run|unsupported|not (allowed|supported|available)|disabled",
    re.IGNORECASE,
)


class CommandRefused(LedgerUnavailable):
    """The server works, but lacks or denies a command other than the scripts, as managed servers do."""


class Redirected(LedgerUnavailable):
    """The key's slot is on another node of the Cluster, or is on its way there."""


def is_read_only(reply: object) -> bool:
    return isinstance(reply, Exception) and any(mark in str(reply) for mark in _READ_ONLY)


def explained(error: BaseException) -> LedgerUnavailable | LedgerDamaged:
    text = str(error)
    if isinstance(error, LedgerUnavailable):
        return error
    if isinstance(error, exceptions.AuthenticationError):
        return LedgerRefused("Redis refused the user name or password")
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return LedgerRefused("Redis's TLS certificate is not trusted")
    if isinstance(error, exceptions.AskError | exceptions.TryAgainError):
        return Redirected("the session's slot is moving to another node", partial=True)
    if _FULL in text:  # Leases are still renewed, so this is no outage.
        return LedgerUnavailable("it is full: its memory has reached maxmemory", partial=True)
    for mark, state in _SERVER_STATES.items():
        if mark in text:
            return LedgerUnavailable(state)
    about_scripts = any(word in text.lower() for word in ("eval", "script"))
    if isinstance(error, exceptions.ResponseError) and _NO_SUCH_COMMAND.search(text) and not about_scripts:
        return CommandRefused(text[:200])
    about_data = any(mark in text for mark in _BAD_DATA) and not any(m in text for m in _NOT_ABOUT_DATA)
    if about_data and type(error) is exceptions.ResponseError:
        return LedgerDamaged("a key in Redis holds something that aw-serve didn't write")
    return LedgerUnavailable(text[:200] or "no answer in time")
