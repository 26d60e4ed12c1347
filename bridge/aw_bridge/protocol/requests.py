"""Reads a request off the wire."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json
from typing_extensions import TypedDict

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.retries import Retry, read_retry

CORRELATION_ID = b"Greentic-Correlation-Id"
IDEMPOTENCY_KEY = b"Greentic-Idempotency-Key"
DISPATCH_ID = b"Greentic-Dispatch-Id"
TENANT = b"Greentic-Tenant"
ENV = b"Greentic-Env"
REPLY_TO = b"Aw-Reply-To"
STREAM = b"Aw-Stream"
EVENT = b"Aw-Event"
REPLAYED = b"Aw-Replayed"
ON_PARK = b"Aw-On-Park"
ON_BUSY = b"Aw-On-Busy"
ORIGIN = b"Aw-Origin-Correlation-Id"

OPERATIONS = ("aw.resume", "aw.complete", "aw.cancel", "aw.status", "aw.forget", "aw.result", "aw.history")
REQUEST_SUFFIX = b".request.v1"
MAX_ID = 4096
MAX_REPLY_TO = 1024
_FOR_EVER_MS = 10**11
_MAX_ECHO = 12_000  # Four of these fit in the 64 KiB of headers that JetStream allows.

NAME = re.compile(rb"[A-Za-z0-9._-]{1,128}")
ROOT = re.compile(r"[\w-]{1,128}(\.[\w-]{1,128}){0,8}", re.ASCII)
_INBOX = re.compile(rb"_INBOX(\.(?![*>](\.|\Z))[!-\-/-~]+)+")
_CR, _LF = b"\r\n"


@with_config(ConfigDict(strict=True))
class _Body(TypedDict):
    target: Annotated[str, Field(min_length=1)]
    operation: NotRequired[str | None]
    mode: NotRequired[Literal["await", "fire_and_forget"] | None]
    input: NotRequired[Any]
    deadline_ms: NotRequired[Annotated[int, Field(ge=0)] | None]


_read_body = TypeAdapter(_Body).validator.validate_json


@dataclass(slots=True)
class Request:
    """If there is a `fault`, the other fields hold whatever could be read."""

    echo: list[tuple[bytes, bytes]]
    """The headers for its response."""
    fault: str = ""
    target: str = ""
    operation: str = ""
    awaited: bool = True
    input: Any = None
    deadline_ms: int | None = None
    tenant: str = "default"
    env: str = "default"
    correlation_id: str = ""
    key: str = ""
    dispatch_id: str = ""
    session_id: str = ""
    """Empty if the request names none and has no key."""
    reply_to: bytes = b""
    stream: bool = False
    trace: dict[str, str] | None = None
    on_park: str = ""
    on_busy: str = ""
    retry: Retry | None = None

    @property
    def text(self) -> str:
        given = self.input
        for text in (given.get("user_text"), given.get("text")) if isinstance(given, dict) else (given,):
            if isinstance(text, str):
                return text
        return ""


def read_request(frame: Frame, native_reply: bytes = b"") -> Request:
    request = Request([])
    _read_headers(request, frame.headers, native_reply)
    body = frame.body.removeprefix(b"\xef\xbb\xbf")
    try:
        fields = _read_body(body)
    except ValidationError as error:
        request.fault = request.fault or _explain(error)
        fields = _salvage(body)
    request.target = fields["target"]
    request.operation = fields.get("operation") or ""
    request.awaited = fields.get("mode") != "fire_and_forget"
    request.input = given = fields.get("input")
    if request.awaited and not request.retry and (fields.get("deadline_ms") or 0) < _FOR_EVER_MS:
        request.deadline_ms = fields.get("deadline_ms")

    session = given.get("session_id") if isinstance(given, dict) else None
    if not isinstance(session, str) or not session:
        request.session_id = request.key
    elif len(session.encode()) <= MAX_ID:
        request.session_id = session
    else:
        request.fault = request.fault or f"input.session_id is over {MAX_ID} bytes."
    if request.operation.startswith("aw.") and request.operation not in OPERATIONS:
        request.fault = request.fault or f"operation is not one of ours: {', '.join(OPERATIONS)}."
    return request


def _read_headers(request: Request, headers: dict[bytes, bytes], native_reply: bytes) -> None:
    request.correlation_id = _read_id(request, CORRELATION_ID, headers.get(b"greentic-correlation-id"))
    request.dispatch_id = _read_id(request, DISPATCH_ID, headers.get(b"greentic-dispatch-id"))
    request.key = (
        _read_id(request, IDEMPOTENCY_KEY, headers.get(b"greentic-idempotency-key")) or request.correlation_id
    )
    request.tenant = _read_name(request, TENANT, headers.get(b"greentic-tenant", b"default"))
    request.env = _read_name(request, ENV, headers.get(b"greentic-env", b"default"))

    if reply_to := headers.get(b"aw-reply-to", native_reply):
        if len(reply_to) <= MAX_REPLY_TO and _INBOX.fullmatch(reply_to):
            request.reply_to = reply_to
            request.stream = headers.get(b"aw-stream", b"").lower() == b"true"
        else:
            request.fault = f"Aw-Reply-To must be a subject under _INBOX., of at most {MAX_REPLY_TO} bytes."
    if given := headers.get(b"aw-on-park"):
        request.on_park = _read_choice(request, ON_PARK, given, ("answer", "wait"))
    if given := headers.get(b"aw-on-busy"):
        request.on_busy = _read_choice(request, ON_BUSY, given, ("queue", "interrupt"))
    request.retry = read_retry(headers)
    if b"traceparent" in headers:
        names = (b"traceparent", b"tracestate")
        request.trace = {name.decode(): headers[name].decode("latin-1") for name in names if name in headers}


def _read_choice(request: Request, name: bytes, value: bytes, choices: tuple[str, str]) -> str:
    if (choice := value.decode("latin-1").lower()) in choices:
        return choice
    request.fault = f"{name.decode()} must be {' or '.join(choices)}."
    return ""


def _read_id(request: Request, name: bytes, value: bytes | None) -> str:
    if value is None:
        return ""
    if _CR in value or _LF in value:
        request.fault = f"{name.decode()} has a line break."
        return ""
    if name is not IDEMPOTENCY_KEY and len(value) <= _MAX_ECHO:
        request.echo.append((name, value))
    if len(value) > MAX_ID:
        request.fault = f"{name.decode()} is over {MAX_ID} bytes."
        return ""
    try:
        return value.decode()
    except UnicodeDecodeError:
        request.fault = f"{name.decode()} is not UTF-8."
        return ""


def _read_name(request: Request, name: bytes, value: bytes) -> str:
    if NAME.fullmatch(value):
        request.echo.append((name, value))
        return value.decode()
    _read_id(request, name, value)
    request.fault = f"{name.decode()} must be 1 to 128 letters, digits, dots, dashes or underscores."
    return ""


def _explain(error: ValidationError) -> str:
    first = error.errors(include_url=False)[0]
    if first["type"] == "json_invalid":
        return f"The body is not JSON in UTF-8: {first['ctx']['error']}."
    return f"{first['loc'][0]}: {first['msg']}." if first["loc"] else "The body must be a JSON object."


def _salvage(body: bytes) -> dict[str, Any]:
    """What decides whether a refusal may be sent at all, and whose it is."""
    try:
        fields = from_json(body)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        return {"target": ""}
    deadline = fields.get("deadline_ms")
    deadline = deadline if type(deadline) is int and deadline >= 0 else None
    return {"target": "", "mode": fields.get("mode"), "input": fields.get("input"), "deadline_ms": deadline}
