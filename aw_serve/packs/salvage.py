"""Tells which tenants a broken agent file was meant for, so that no other learns its name."""

import re

from aw_serve.packs.listing import UNKNOWN

_KEY = re.compile(
    r"""(?:^|[{,]|(?=["']))[ \t]*+["']?ten+[aent]{2,4}s?["']?[ \t]*+(?:[:=]|(?=\[)|$)""", re.I | re.M
)
"""`tenants`, which may be misspelt, misplaced or without its colon."""
_VALUE = re.compile(r"[^\]}:]*?(?=[\]}]|\Z|[\n,][^\n,:\]}]*+:)")
"""Up to a closing bracket, or the next key."""
_COMMENT = re.compile(r"(?<!\S)#.*")
_NAME = re.compile(r"(?!null$|None$)[A-Za-z0-9._-]{1,128}")


def tenants_in(text: str) -> list[str]:
    """Empty if the text has no such key. UNKNOWN, which is no tenant's name, if its value can't be made out."""
    text = _COMMENT.sub("", text.replace("\r", ""))
    if not (keys := [*_KEY.finditer(text)]):
        return []
    value = _VALUE.match(text, keys[0].end())
    names = [name for name in re.findall(r"""[^\s,\["']+""", value[0] if value else "") if name != "-"]
    return names if len(keys) == 1 and names and all(map(_NAME.fullmatch, names)) else [UNKNOWN]
