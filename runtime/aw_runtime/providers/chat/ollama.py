"""Ollama cuts a prompt to its context in silence. Only its count of the prompt's tokens shows that."""

import re

from aw_runtime.core.history import tokens, tokens_of
from aw_runtime.core.messages import ModelRequest
from aw_runtime.core.values import as_text
from aw_runtime.providers.files import in_words, is_text

_AT_LEAST_A_TOKEN = re.compile(
    r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\d{1,3}|[^\s!-@\[-`{-~\u3040-\u9fff]{1,16}"
)
"""A few Chinese, Japanese or Korean characters, a few digits, or a word."""
_SMALLEST_CONTEXT = 2048
_SLACK = 128


def was_cut(request: ModelRequest, counted: int) -> bool:
    texts = [request.system_prompt]
    for message in request.messages:
        texts += [message.content, *(as_text(call.args) for call in message.tool_calls or ())]
        texts += map(in_words, filter(is_text, message.attachments or ()))
    text = "\n".join(texts)
    usual = tokens_of(text)
    # A cut leaves the context's size, or half of it and a few more, and that size is nearly always a power of two.
    at_a_limit = counted >= _SMALLEST_CONTEXT and (counted // 4).bit_count() == 1
    if at_a_limit and usual + tokens(request.tools) > 1.1 * counted:
        return True
    # The tools are left out of this, since templates show more or less of them.
    needed = (counted + _SLACK) / 0.9
    return bool(counted) and usual > needed and len(_AT_LEAST_A_TOKEN.findall(text)) > needed
