"""The header that marks a request as the retry of a dead letter."""

import re
from dataclasses import dataclass

RETRY = b"Aw-Retry"
_VALUE = re.compile(r"(\d{19}-\w{1,32}) (\d{19}-\w{1,32})( force)?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Retry:
    origin: str
    """The position at which the request was first sent."""
    position: str
    """The position of the message that became the letter. It is later than `origin` if that was itself a retry."""
    force: bool = False

    @property
    def header(self) -> tuple[bytes, bytes]:
        return RETRY, f"{self.origin} {self.position}{' force' * self.force}".encode()


def read_retry(headers: dict[bytes, bytes]) -> Retry | None:
    found = _VALUE.fullmatch(headers.get(RETRY.lower(), b"").decode("latin-1"))
    return Retry(found[1], found[2], bool(found[3])) if found else None
