"""The console's errors, and their HTTP statuses."""

from collections.abc import Sequence

import structlog
from pydantic_core import ErrorDetails

from aw_bridge.connection.errors import Unavailable
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_runtime.core.codec import Unreadable
from aw_serve.record.values import NeedsDatabase, RecordUnavailable

log = structlog.get_logger()
_CODES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    409: "conflict",
    413: "too_large",
    429: "rate_limited",
    500: "internal_error",
    503: "unavailable",
    504: "timeout",
}
_GIVEN_BY_US = dict.fromkeys(("cursor", "before"), "the previous page") | dict.fromkeys(
    ("after", "Last-Event-ID"), "an event's `id`"
)


class Problem(Exception):
    """An HTTP error whose message is shown to the user."""

    def __init__(self, status: int, message: str, code: str = "", *, retryable: bool | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code or _CODES.get(status, "invalid_request")
        self.retryable = status in (429, 503) if retryable is None else retryable


def no_such_run() -> Problem:
    return Problem(
        404, "There is no such run. It may have expired, or its conversation may have been erased."
    )


def problem_of(error: Exception) -> Problem | None:
    """Translate an exception for the user. Return None if it is unexpected, and so a bug."""
    match error:
        case Problem():
            return error
        case LedgerUnavailable():
            return Problem(503, "Redis can't be reached right now.")
        case Unavailable():  # The error names the server, which a webhook's sender mustn't learn.
            log.warning("NATS didn't take a request", error=str(error))
            return Problem(503, "NATS can't take the request right now. The console's log says why.")
        case RecordUnavailable():
            log.warning("the database is away", error=str(error))
            return Problem(503, "The database can't be used right now. The console's log says why.")
        case NeedsDatabase():
            return Problem(422, f"{error}.")
        case LedgerDamaged() | LaterFormat():
            return Problem(409, f"A record in Redis can't be read: {error}.", "unreadable")
        case Unreadable():
            return Problem(409, f"The history can't be read: {error}.", "unreadable")
        case TimeoutError():
            return Problem(504, "No replica answered in time. The request may yet be carried out.")
    return None


def describe_invalid(place: Sequence[str | int], error: ErrorDetails) -> str:
    """Name the field that is wrong, and never quote its value."""
    where = ".".join(str(part)[:64] for part in place if "[" not in str(part))
    fault = error["msg"].removeprefix("Value error, ")
    if error["type"] == "string_pattern_mismatch" and where in _GIVEN_BY_US:
        fault = f"pass the value that {_GIVEN_BY_US[where]} gave"
    return f"{where}: {fault}."
