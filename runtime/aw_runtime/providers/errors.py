"""What a provider's error means for the turn. Servers word the same thing in many ways."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from aw_runtime.core.messages import BadRequest, ContextTooLong, ModelError, Overloaded

_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input|messages?) (is |was |are )?too long|too many tokens"
    r"|maximum (prompt|model|input) length|max_model_len|input token count|reduce the length|max_new_tokens` must"
    r"|request[ _]too[ _]large|exceeded model token limit|range of input length",
    re.IGNORECASE,
)
_UNUSABLE = re.compile(
    r"insufficient_quota|credit balance|billing_hard_limit|api[ _]key|model_not_found|invalid[ _]model",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"""code["']: ?["'](content_filter|content_policy_violation|invalid_prompt|data_inspection_failed)["']"""
)
_BUSY = re.compile(r"overloaded|rate[ _]limit", re.IGNORECASE)
_REJECTED = re.compile(r"invalid_request_error|BadRequestError")


class Filtered(ModelError):
    """A content filter refused the request, which some providers answer with an error."""


def provider_error(status: int | None, body: str, retry_after: float | None = None) -> ModelError:
    """With no status, the error came in place of an answer or in the middle of one."""
    detail = f"HTTP {status}: {body}" if status else f"the provider failed: {body}"
    body = body[:4000]
    # Of a 429 that is about one request's size, waiting changes nothing.
    if status == 413 or (status == 429 and "request too large" in body.lower()):
        return ContextTooLong(detail)
    if status not in (401, 403, 404, 429) and _TOO_LONG.search(body):
        return ContextTooLong(detail)
    if _FILTERED.search(body):
        return Filtered(detail)
    if "insufficient_quota" in body or (status in (None, 400) and _UNUSABLE.search(body)):
        return ModelError(detail)
    if status in (429, 503, 529) or (status is None and _BUSY.search(body)):
        return Overloaded(detail, retryable=True, retry_after=retry_after)
    if status in (400, 415, 422) or (status is None and _REJECTED.search(body)):
        return BadRequest(detail)
    retryable = status is None or status in (408, 409) or status >= 500
    return ModelError(detail, retryable=retryable, retry_after=retry_after)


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
