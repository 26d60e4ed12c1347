"""Classifies providers' errors. Servers word the same error in many ways, so this matches on words too."""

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

ABORTED = ("error", "abort", "insufficient_system_resource", "network_error")
"""The finish reasons of an answer that the provider didn't finish."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_CONTEXT = r"context[ _](length|window|size|limit)"
_TOO_LONG = _any_of(
    rf"(exceed|longer than|larger than|maximum).{{0,40}}{_CONTEXT}|{_CONTEXT}.{{0,20}}(exceeded|of only)",
    r"ContextWindowExceeded|(prompt|input|messages?) (is |was |are )?too long|too many (input tokens|tokens:)",
    r"maximum (prompt|model|input) length|max_model_len|input token count.{0,20}exceeds|max_new_tokens` must",
    r"request[ _]too[ _]large|exceeded model token limit|range of input length",
)
_MAYBE_TOO_LONG = _any_of(_CONTEXT, "too many (input )?tokens|input token count|reduce the length")
"""Transient errors use these words too, so they count only when the request was rejected as invalid."""
_THROTTLED = _any_of(
    r"throttl(ed|ingException)|rate.?limit.?(error|exceeded|reached)|too.?many.?requests|resource.exhausted",
    r"too many tokens\W+(please )?(wait|try|retry)|(tokens|requests) per (sec|min|hour|day)",
)
_BUSY = _any_of(r"\bwait|\bbusy|later\b")
_MAYBE_THROTTLED = _any_of("too many tokens|throttl|rate.?limit")
"""Rejections of invalid requests use these words too, so they count only in other errors."""
_NO_CREDIT = _any_of(
    "insufficient.(quota|balance|credits)|credit balance|billing_(hard_limit|error|not_active)"
)
_BAD_KEY = _any_of("api[ _]key|authentication_?error|permission_error")
_NO_MODEL = _any_of("model_not_found|invalid[ _]model")
_REJECTED = _any_of("invalid_request_error|BadRequestError")
_WANTS_TOOLS = _any_of("toolConfig field must be defined", "tool calling without .tools=")
_STREAM_FAILED = _any_of("modelStreamErrorException")
_A_FILE = r"(?<![a-z])(image|picture|document|pdf|file)s?(?![a-z])"
_MENTIONS_FILE = _any_of(_A_FILE)
_OVER_A_LIMIT = _any_of(
    rf"{_A_FILE}.{{0,60}}(exceed|too.(large|big|long)|(larger|smaller) than|below \d)",
    rf"(maximum|too many).{{0,20}}{_A_FILE}",
)
_A_SIZE = _any_of(r"\d ?([kmg]i?b|bytes|pixels|px)\b")
_NOT_ABOUT_FILES = _any_of("token", "deadline", "timed? ?out")
_BODY_TOO_LARGE = _any_of(r"^HTTP 413|(payload|request|body) size exceeds")
_FILTERED = re.compile(
    r"""code["']: ?["'](content_filter|content_policy_violation|invalid_prompt|data_inspection_failed)["']"""
)
_QUOTED = re.compile(r"""["'](?:input|content|failed_generation)["']: ?(["'])(?:\\.|(?!\1)[^\\])*+""")
"""Text of the user's or the model's that an error quotes. It is removed before the error's words are matched."""


class Filtered(ModelError):
    """A content filter refused the request, which some providers answer with an error."""


def provider_error(
    status: int | None, body: str, retry_after: float | None = None, *, read_as: int | None = None
) -> ModelError:
    """Classify an error response. `status` is None if the error came inside a successful response.

    `read_as` is the status to classify by, where an SDK has already recognised the kind of error.
    """
    detail = f"HTTP {status}: {body}" if status else f"the provider failed: {body}"
    status, words = read_as or status, _QUOTED.sub("", body[:4000])
    kind = _kind_of(status, words)
    if kind is ModelError:
        transient = status in (408, 409, 424) or status >= 500 if status else not _NO_MODEL.search(words)
        transient = transient or bool(_STREAM_FAILED.search(words))
    else:
        transient = issubclass(kind, Overloaded)
    if kind is ContextTooLong and status and status >= 500:
        return MaybeTooLong(detail)
    waits = transient and retry_after and 0 < retry_after < math.inf
    return kind(detail, retryable=transient, retry_after=retry_after if waits else None)


def _kind_of(status: int | None, words: str) -> type[ModelError]:
    """The first rule that matches decides. Words are tried before most statuses, since gateways change statuses."""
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
        BadRequest
        if rejected and not (_NO_MODEL.search(words) or _STREAM_FAILED.search(words))
        else ModelError
    )


def as_file_error(error: ModelError, messages: list[Message]) -> ModelError:
    """The same error, as a `BadFile` if the attachments of these messages are its cause."""
    files = [file for message in messages for file in message.attachments or ()]
    words = _QUOTED.sub("", str(error))
    if (
        not files
        or isinstance(error, Overloaded | BadCredentials | Filtered)
        or _NOT_ABOUT_FILES.search(words)
    ):
        return error
    if error.retryable and not _A_SIZE.search(words):  # Such as "Too many open files".
        return error
    mostly_files = sum(len(file.data or b"") for file in files) > sum(len(m.content) for m in messages)
    if _OVER_A_LIMIT.search(words) or (mostly_files and _BODY_TOO_LARGE.search(words)):
        return FileTooLarge(str(error))
    return BadFile(str(error)) if isinstance(error, BadRequest) and _MENTIONS_FILE.search(words) else error


def ended_early() -> ModelError:
    return ModelError("the provider's stream ended early", retryable=True)


def retry_after_in(headers: Mapping[str, str]) -> float | None:
    """The wait that the headers ask for, in seconds. `Retry-After` may hold seconds or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
