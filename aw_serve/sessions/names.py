"""The names under which the ledger knows sessions, runs and holders."""

import itertools
import re
import secrets
from collections.abc import Callable
from hashlib import blake2b

RUN_ID = re.compile(r"[0-9a-f]{24}-[0-9a-z]{1,32}")


def digest(text: str, size: int = 16) -> str:
    return blake2b(text.encode(), digest_size=size).hexdigest()


def tag_of(run_id: str) -> str:
    return run_id.partition("-")[0]


def token_source() -> Callable[[], str]:
    """Makes lease tokens that no other process makes."""
    process, numbers = secrets.token_hex(8), itertools.count()
    return lambda: f"{process}-{next(numbers)}"
