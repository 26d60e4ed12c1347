"""Recovers the `tenants` of a broken agent file, so that other tenants don't learn that the agent exists."""

import re

from aw_serve.packs.listing import UNKNOWN

_KEY = re.compile(
    r"""(?:^|[{,]|(?=["']))[ \t]*+["']?ten+[aent]{2,4}s?["']?[ \t]*+(?:[:=]|(?=\[)|$)""", re.I | re.M
)
"""Matches the key `tenants`, even if it is misspelt, misplaced or lacks its colon."""
_VALUE = re.compile(r"[^\]}:]*?(?=[\]}]|\Z|[\n,][^\n,:\]}]*+:)")
"""Matches a value, up to a closing bracket or the next key."""
_COMMENT = re.compile(r"(?<!\S)#.*")
_NAME = re.compile(r"(?!null$|None$)[A-Za-z0-9._-]{1,128}")


def tenants_in(text: str) -> list[str]:
    """Return the tenants that the text names: none if it has no such key, or [UNKNOWN] if the value is unclear."""
    text = _COMMENT.sub("", text.replace("\r", ""))
    if not (keys := [*_KEY.finditer(text)]):
        return []
    value = _VALUE.match(text, keys[0].end())
    names = [name for name in re.findall(r"""[^\s,\["']+""", value[0] if value else "") if name != "-"]
    return names if len(keys) == 1 and names and all(map(_NAME.fullmatch, names)) else [UNKNOWN]
