"""What a member of staff may do in a conversation. The service and the library's `Session` both go by this."""

from typing import Any

from aw_runtime.core.history import StaffAct
from aw_runtime.core.values import clean

_MAX_BY = 256
NOT_WITH_HUMAN = "No person has that conversation. Take it over first."


def read_act(kind: Any, by: object, text: object) -> StaffAct:
    """Raises ValueError."""
    if not (isinstance(by, str) and by.strip()):
        raise ValueError("`by` must say who you are.")
    if kind == "say" and not (isinstance(text, str) and text.strip()):
        raise ValueError("`text` must be what you say.")
    return StaffAct(kind, clean(by[:_MAX_BY]))


def may_act(act: StaffAct, *, with_human: bool) -> bool:
    return with_human or act.kind == "take_over"
