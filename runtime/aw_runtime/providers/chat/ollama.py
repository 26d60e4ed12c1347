"""Detects that Ollama truncated a prompt to fit its context. The only sign is its count of the prompt's tokens."""

import re
from dataclasses import replace

from aw_runtime.core.history import tokens_of
from aw_runtime.core.messages import ModelRequest
from aw_runtime.core.values import as_text
from aw_runtime.providers.files import as_prompt_text, is_text

_AT_LEAST_A_TOKEN = re.compile(
    r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\d{1,3}|[^\s!-@\[-`{-~\u3040-\u9fff]{1,16}"
)
"""A few Chinese, Japanese or Korean characters, a few digits, or a word."""
_SMALLEST_CONTEXT = 2048
_SLACK, _MARGIN = 128, 0.9
"""A count shows truncation only if, with this many tokens added, it is below this share of our lowest estimate."""


def was_cut(request: ModelRequest, counted: int) -> bool:
    """Whether Ollama counted fewer tokens than the prompt has words.

    Tools are left out of the estimate, since chat templates differ in how much of them they show.
    """
    texts = [request.system_prompt]
    for message in request.messages:
        texts += [message.content, *(as_text(call.args) for call in message.tool_calls or ())]
        texts += map(as_prompt_text, filter(is_text, message.attachments or ()))
    text, needed = "\n".join(texts), (counted + _SLACK) / _MARGIN
    return bool(counted) and tokens_of(text) > needed and len(_AT_LEAST_A_TOKEN.findall(text)) > needed


def is_at_a_limit(counted: int) -> bool:
    """Whether the count is one that truncation would leave.

    Truncation leaves the context's size, or half of it plus up to three. That size is usually a power of two.
    """
    return counted >= _SMALLEST_CONTEXT and (counted // 4).bit_count() == 1


def padded(request: ModelRequest) -> ModelRequest:
    """The request with a few more tokens, to test a count that is at a limit.

    A truncated prompt's count won't grow.
    """
    *earlier, last = request.messages
    return replace(request, messages=[*earlier, replace(last, content=last.content + " ." * 16)])
