"""Ollama cuts a prompt to its context in silence. Only its count of the prompt's tokens shows that."""

import re
from dataclasses import replace

from aw_runtime.core.history import tokens_of
from aw_runtime.core.messages import ModelRequest
from aw_runtime.core.values import as_text
from aw_runtime.providers.files import in_words, is_text

_AT_LEAST_A_TOKEN = re.compile(
    r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\d{1,3}|[^\s!-@\[-`{-~\u3040-\u9fff]{1,16}"
)
"""A few Chinese, Japanese or Korean characters, a few digits, or a word."""
_SMALLEST_CONTEXT = 2048
_SLACK, _MARGIN = 128, 0.9
"""The count may be this many tokens short, and then this share of our lowest estimate, with nothing cut."""


def was_cut(request: ModelRequest, counted: int) -> bool:
    """The count is below the prompt's number of words. Tools are left out, as templates show more or less of them."""
    texts = [request.system_prompt]
    for message in request.messages:
        texts += [message.content, *(as_text(call.args) for call in message.tool_calls or ())]
        texts += map(in_words, filter(is_text, message.attachments or ()))
    text, needed = "\n".join(texts), (counted + _SLACK) / _MARGIN
    return bool(counted) and tokens_of(text) > needed and len(_AT_LEAST_A_TOKEN.findall(text)) > needed


def is_at_a_limit(counted: int) -> bool:
    """A cut leaves the context's size, or half of it and up to three more. That size is mostly a power of two."""
    return counted >= _SMALLEST_CONTEXT and (counted // 4).bit_count() == 1


def a_little_longer(request: ModelRequest) -> ModelRequest:
    """A whole prompt can be at a limit by chance. Then this one's count is higher, and otherwise it isn't."""
    *earlier, last = request.messages
    return replace(request, messages=[*earlier, replace(last, content=last.content + " ." * 16)])
