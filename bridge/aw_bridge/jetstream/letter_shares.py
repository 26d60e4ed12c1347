"""Limits each tenant's share of the dead letters' stream.

A full stream drops its oldest message, whichever tenant's that is, so the stream must never fill. A letter's subject
is `STREAM.REASON-TENANT-BITS`, where TENANT is a digest and 2**BITS bounds the letter's size. The stream's counts by
subject then show how much each tenant holds, with no permission beyond STREAM.INFO.
"""

from collections.abc import Collection
from hashlib import blake2b

from aw_bridge.jetstream.api import Json

_OVERHEAD = 256
"""Bytes that the server counts for a message beyond its body."""
_RESERVE = 1 / 8
"""The part of the stream that is kept for letters that may follow a write."""


def _digest(tenant: str) -> str:
    """Return a short digest, so that invented tenants can't make the list of subjects grow without bound."""
    return blake2b(tenant.encode(), digest_size=2).hexdigest()[:3]


def subject_for(stream: str, reason: str, tenant: str, size: int) -> str:
    return f"{stream}.{reason}-{_digest(tenant)}-{(size + _OVERHEAD).bit_length()}"


def _parts(subject: str) -> list[str]:
    """Split a subject into reason, tenant and bits. An earlier release's subjects have only the reason."""
    return subject.rpartition(".")[2].split("-")


def reason_in(subject: str) -> str:
    return _parts(subject)[0]


def largest_on(subject: str) -> int:
    """Return an upper bound on the size of the subject's letters."""
    bits = _parts(subject)[-1]
    return 1 << int(bits) if bits.isdecimal() else 2**26


def may_be_of(subject: str, tenants: Collection[str]) -> bool:
    return len(parts := _parts(subject)) != 3 or parts[1] in map(_digest, tenants)


def is_over_half_full(info: Json, size: int) -> bool:
    """Whether a letter of this size would take the stream over half full. Below that, every letter fits."""
    config, state = info["config"], info["state"]
    return bool(
        0 < config["max_bytes"] < 2 * (state["bytes"] + size + _OVERHEAD)
        or 0 < config["max_msgs"] < 2 * (state["messages"] + 1)
    )


def fits(info: Json, tenant: str, size: int, *, wrote: bool, cut: bool) -> bool:
    """Whether a letter fits in its tenant's share.

    A tenant may hold as much as remains free, so a lone tenant gets half of the stream. The share is larger for a
    truncated letter, and larger still for a letter that may follow a write.
    """
    config, state, digest = info["config"], info["state"], _digest(tenant)
    own = [
        (count, 2 ** int(parts[2]))
        for subject, count in state.get("subjects", {}).items()
        if len(parts := _parts(subject)) == 3 and parts[1] == digest
    ]
    multiple = (2 if wrote else 1) * (1.5 if cut else 1)

    def within(limit: int, used: int, held: int, more: int) -> bool:
        free, reserve = limit - used - more, 0 if wrote else limit * _RESERVE
        return limit <= 0 or (free >= reserve and min(held, used) + more <= multiple * free)

    held_bytes, held_letters = sum(count * bound for count, bound in own), sum(count for count, _ in own)
    return within(config["max_bytes"], state["bytes"], held_bytes, size + _OVERHEAD) and within(
        config["max_msgs"], state["messages"], held_letters, 1
    )
