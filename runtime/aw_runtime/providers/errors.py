"""What a provider's error means for the turn. Servers word the same thing in many ways."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from aw_runtime.core.messages import (
    BadCredentials,
    BadFile,
    BadRequest,
    ContextTooLong,
    FileTooLarge,
    MaybeTooLong,
    Message,
    ModelError,
    Overloaded,
    RateLimited,
)

GAVE_UP = ("error", "abort", "insufficient_system_resource", "network_error")
"""The finish reasons of an answer that the provider didn't finish."""


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_CONTEXT = r"context[ _](length|window|size|limit)"
_TOO_LONG = _words(
    rf"(exceed|longer than|larger than|maximum).{{0,40}}{_CONTEXT}|{_CONTEXT}.{{0,20}}(exceeded|of only)",
    r"ContextWindowExceeded|(prompt|input|messages?) (is |was |are )?too long|too many (input tokens|tokens:)",
    r"maximum (prompt|model|input) length|max_model_len|input token count.{0,20}exceeds|max_new_tokens` must",
    r"request[ _]too[ _]large|exceeded model token limit|range of input length",
)
_MAYBE_TOO_LONG = _words(_CONTEXT, "too many (input )?tokens|input token count|reduce the length")
"""Passing faults use these words too, so they count only in the rejection of a request."""
_THROTTLED = _words(
    r"throttl(ed|ingException)|rate.?limit.?(error|exceeded|reached)|too.?many.?requests|resource.exhausted",
    r"too many tokens\W+(please )?(wait|try|retry)|(tokens|requests) per (sec|min|hour|day)",
)
_BUSY = _words(r"\bwait|\bbusy|later\b")
_MAYBE_THROTTLED = _words("too many tokens|throttl|rate.?limit")
"""Rejections use these words too, so they count only outside one."""
_NO_CREDIT = _words(
    "insufficient.(quota|balance|credits)|credit balance|billing_(hard_limit|error|not_active)"
)
_BAD_KEY = _words("api[ _]key|authentication_?error|permission_error")
_NO_MODEL = _words("model_not_found|invalid[ _]model")
_REJECTED = _words("invalid_request_error|BadRequestError")
_WANTS_TOOLS = _words("toolConfig field must be defined", "tool calling without .tools=")
_BROKE_OFF = _words("modelStreamErrorException")
_A_FILE = r"(?<![a-z])(image|picture|document|pdf|file)s?(?![a-z])"
_OF_A_FILE = _words(_A_FILE)
_OVER_A_LIMIT = _words(
    rf"{_A_FILE}.{{0,60}}(exceed|too.(large|big|long)|(larger|smaller) than|below \d)",
    rf"(maximum|too many).{{0,20}}{_A_FILE}",
)
_A_SIZE = _words(r"\d ?([kmg]i?b|bytes|pixels|px)\b")
_NOT_OF_FILES = _words("token", "deadline", "timed? ?out")
_BODY_TOO_LARGE = _words(r"^HTTP 413|(payload|request|body) size exceeds")
_FILTERED = re.compile(
    r"""code["']: ?["'](content_filter|content_policy_violation|invalid_prompt|data_inspection_failed)["']"""
)
_QUOTED = re.compile(r"""["'](?:input|content|failed_generation)["']: ?(["'])(?:\\.|(?!\1)[^\\])*+""")
"""Some errors quote what the user or the model wrote, which says nothing of the fault."""


class Filtered(ModelError):
    """A content filter refused the request, which some providers answer with an error."""


def provider_error(
    status: int | None, body: str, retry_after: float | None = None, *, read_as: int | None = None
) -> ModelError:
    """With no status, the error came in place of an answer or in the middle of one.

    `read_as` is the usual status for this kind of error, if an SDK has told its kind.
    """
    detail = f"HTTP {status}: {body}" if status else f"the provider failed: {body}"
    status, words = read_as or status, _QUOTED.sub("", body[:4000])
    kind = _kind_of(status, words)
    if kind is ModelError:
        passes = status in (408, 409, 424) or status >= 500 if status else not _NO_MODEL.search(words)
        passes = passes or bool(_BROKE_OFF.search(words))
    else:
        passes = issubclass(kind, Overloaded)
    if kind is ContextTooLong and status and status >= 500:
        return MaybeTooLong(detail)
    waits = passes and retry_after and 0 < retry_after < math.inf
    return kind(detail, retryable=passes, retry_after=retry_after if waits else None)


def _kind_of(status: int | None, words: str) -> type[ModelError]:
    """The first rule that fits decides. Words come before most statuses, since gateways change those."""
    rejected = status in (400, 415, 422) or (not status and bool(_REJECTED.search(words)))
    if status in (401, 402) or _NO_CREDIT.search(words):
        return BadCredentials
    # One request is larger than the whole of a rate limit, so waiting changes nothing.
    if status in (413, 429, None) and "request too large" in words.lower():
        return ContextTooLong
    if _FILTERED.search(words):
        return Filtered
    if status == 429 or _THROTTLED.search(words):
        return RateLimited
    if status == 403:
        return BadCredentials
    if status == 404:
        return ModelError
    if status == 529 or (not rejected and "overloaded" in words.lower()):
        return Overloaded
    if not rejected and status != 413 and _BUSY.search(words) and _MAYBE_TOO_LONG.search(words):
        return RateLimited
    if status == 413 or _TOO_LONG.search(words) or (rejected and _MAYBE_TOO_LONG.search(words)):
        return ContextTooLong
    if not rejected and _MAYBE_THROTTLED.search(words):
        return RateLimited
    if status in (None, 400) and _BAD_KEY.search(words):
        return BadCredentials
    if status == 503:
        return Overloaded
    if _WANTS_TOOLS.search(words):
        return BadRequest
    return (
        BadRequest if rejected and not (_NO_MODEL.search(words) or _BROKE_OFF.search(words)) else ModelError
    )


def blaming_files(error: ModelError, messages: list[Message]) -> ModelError:
    """The same error, as a `BadFile` if the attachments of these messages are its cause."""
    files = [file for message in messages for file in message.attachments or ()]
    words = _QUOTED.sub("", str(error))
    if not files or isinstance(error, Overloaded | BadCredentials | Filtered) or _NOT_OF_FILES.search(words):
        return error
    if error.retryable and not _A_SIZE.search(words):  # As "Too many open files" is.
        return error
    mostly_files = sum(len(file.data or b"") for file in files) > sum(len(m.content) for m in messages)
    if _OVER_A_LIMIT.search(words) or (mostly_files and _BODY_TOO_LARGE.search(words)):
        return FileTooLarge(str(error))
    return BadFile(str(error)) if isinstance(error, BadRequest) and _OF_A_FILE.search(words) else error


def ended_early() -> ModelError:
    return ModelError("the provider's stream ended early", retryable=True)


def retry_after_in(headers: Mapping[str, str]) -> float | None:
    """In seconds. The header may give those or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
