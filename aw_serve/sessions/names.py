"""The names under which the ledger knows sessions and runs."""

import re
from hashlib import blake2b

RUN_ID = re.compile(r"[0-9a-f]{24}-[0-9a-z]{1,32}")


def digest(text: str, size: int = 16) -> str:
    return blake2b(text.encode(), digest_size=size).hexdigest()


def named_dispatch(dispatch_id: str) -> str:
    """The ledger's name for the dispatch that its sender gave this id."""
    return digest(f"id {dispatch_id}")


def is_side_turn(run_id: str) -> bool:
    return run_id.endswith("s")


def tag_of(run_id: str) -> str:
    """The ledger's name for the run's session."""
    return run_id.partition("-")[0]
