"""A session's tag: the digest under which it is stored, which holds none of the caller's text."""

from hashlib import blake2b


def session_tag(tenant: str, env: str, session_id: str) -> str:
    return blake2b(f"{tenant} {env} {session_id}".encode(), digest_size=12).hexdigest()
