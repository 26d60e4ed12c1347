"""Reads a request off the wire."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.retries import Retry, read_retry
from aw_bridge.protocol.values import FEW_VALUES, MAX_VALUES, TOO_MANY, count_values, find_scalars
from aw_digits import loads

CORRELATION_ID = b"Greentic-Correlation-Id"
IDEMPOTENCY_KEY = b"Greentic-Idempotency-Key"
DISPATCH_ID = b"Greentic-Dispatch-Id"
TENANT = b"Greentic-Tenant"
ENV = b"Greentic-Env"
REPLY_TO = b"Aw-Reply-To"
STREAM = b"Aw-Stream"
EVENT = b"Aw-Event"
WATCHED = b"Aw-Watched"
"""From a console, which is listening to the request's session."""
ASKED_BY = b"Aw-Asked-By"
"""From a console: a digest of each name of the user who sent the request, who may then not approve it."""
REPLAYED = b"Aw-Replayed"
ON_PARK = b"Aw-On-Park"
ON_BUSY = b"Aw-On-Busy"
ORIGIN = b"Aw-Origin-Correlation-Id"
OWNER = b"Aw-Owner"
"""In the results stream: the session's digest, a slash, and the user's."""

RESUMES = ("aw.resume", "aw.complete")
"""The operations that carry on a parked run. Their input may hold numbers that must keep their digits."""
READS = ("aw.status", "aw.result", "aw.history")
STAFF_ACTS = ("aw.take_over", "aw.say", "aw.hand_back")
"""Each of these is a turn of its session, and waits for the turns before it."""
OPERATIONS = (*RESUMES, "aw.cancel", "aw.forget", "aw.feedback", *READS, *STAFF_ACTS)
REQUEST_SUFFIX = b".request.v1"
MAX_ID = 4096
MAX_REPLY_TO = 1024
MAX_EARLIER_TURNS = 1000
_FOR_EVER_MS = 10**11
_MAX_ECHO = 12_000  # Four of these fit in the 64 KiB of headers that JetStream allows.
_VALUE_WEIGHT = 10

NAME = re.compile(rb"[A-Za-z0-9._-]{1,128}")
ROOT = re.compile(r"[\w-]{1,128}(\.[\w-]{1,128}){0,8}", re.ASCII)
_INBOX = re.compile(rb"_INBOX(\.(?![*>](\.|\Z))[!-\-/-~]+)+")
_Input = TypeVar("_Input")
Secrets = Annotated[dict[str, Annotated[str, Field(max_length=16_384)]], Field(max_length=20)]


@with_config(ConfigDict(strict=True))
class EarlierTurn(TypedDict):
    user: str
    reply: str


@with_config(ConfigDict(strict=True))
class _Body(TypedDict, Generic[_Input]):
    target: Annotated[str, Field(min_length=1)]
    operation: NotRequired[str | None]
    mode: NotRequired[Literal["await", "fire_and_forget"] | None]
    input: NotRequired[_Input]
    deadline_ms: NotRequired[Annotated[int, Field(ge=0)] | None]
    history: NotRequired[Annotated[list[EarlierTurn], Field(max_length=MAX_EARLIER_TURNS)] | None]
    secrets: NotRequired[Secrets | None]


class _Ids(TypedDict, total=False):
    session_id: Any


_read_body = TypeAdapter(_Body[Any]).validate_json
_read_ids_only = TypeAdapter(_Body[Annotated[_Ids | Any, Field(union_mode="left_to_right")]]).validate_json


@dataclass(slots=True)
class Request:
    """A parsed request. If it is invalid, `fault` says why, and the other fields hold whatever could be read."""

    echo: list[tuple[bytes, bytes]]
    """The headers to copy to the response."""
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
    """`input.session_id`, or else the key. It is empty if the request has neither."""
    numbered_session: bool = False
    reply_to: bytes = b""
    stream: bool = False
    watched: bool = False
    asked_by: tuple[str, ...] = ()
    history: Sequence[EarlierTurn] = ()
    secrets: Mapping[str, str] | None = field(default=None, repr=False)
    trace: dict[str, str] | None = None
    on_park: str = ""
    on_busy: str = ""
    retry: Retry | None = None
    weight: int = 0
    """The bytes that the request counts against a replica's memory: its body's size, plus more for many values."""

    @property
    def text(self) -> str:
        given = self.input
        for text in (given.get("user_text"), given.get("text")) if isinstance(given, dict) else (given,):
            if isinstance(text, str):
                return text
        return ""


class _BulkyRequest(Request):
    """A request with many JSON values.

    Its input is parsed on each use, so that it takes little memory while it waits.
    """

    def __init__(self, body: bytes, values: int) -> None:
        super().__init__([], weight=len(body) + values * _VALUE_WEIGHT)
        self._body = body

    @property
    def input(self) -> Any:
        return (loads if self.operation in RESUMES else _object_in)(self._body).get("input")

    @input.setter
    def input(self, _: Any) -> None:
        """Ignore the assignment, since the input is read from the body."""


def read_request(frame: Frame, native_reply: bytes = b"") -> Request:
    body = frame.body.removeprefix(BOM_UTF8)
    values = count_values(body)
    bulky = FEW_VALUES < values <= MAX_VALUES
    request = _BulkyRequest(body, values) if bulky else Request([], weight=len(body))
    _read_headers(request, frame.headers, native_reply)
    fields: Mapping[str, Any]
    if values > MAX_VALUES:
        request.fault, fields = request.fault or TOO_MANY, _salvage(_outline(body))
    else:
        try:
            fields = _read_ids_only(body) if bulky else _read_body(body)
        except ValidationError as error:
            request.fault, fields = request.fault or _explain(error), _salvage(_object_in(body))
    request.target = fields["target"]
    request.operation = fields.get("operation") or ""
    request.awaited = fields.get("mode") != "fire_and_forget"
    request.history, request.secrets = fields.get("history") or (), fields.get("secrets")
    if request.operation in RESUMES and not bulky:
        fields = loads(body)
    request.input = given = fields.get("input")
    if request.awaited and not request.retry and (fields.get("deadline_ms") or 0) < _FOR_EVER_MS:
        request.deadline_ms = fields.get("deadline_ms")

    try:
        request.session_id = read_session_id(given) or request.key
        request.numbered_session = isinstance(given, dict) and type(given.get("session_id")) is int
    except ValueError as error:
        request.fault = request.fault or f"{error}."
    if request.operation.startswith("aw.") and request.operation not in OPERATIONS:
        request.fault = request.fault or f"operation is not one of ours: {', '.join(OPERATIONS)}."
    return request


def without_secrets(body: bytes) -> bytes:
    """The body as it may be stored. One that can't be parsed is cut where it first mentions secrets."""
    if count_values(body) <= MAX_VALUES and (fields := _object_in(body.removeprefix(BOM_UTF8))):
        return to_json(fields | {"secrets": None}) if fields.get("secrets") else body
    return body.partition(b"secrets")[0]


def read_session_id(given: Any) -> str:
    """Return `input.session_id` as a string, which is empty if there is none. Raises ValueError."""
    value = given.get("session_id") if isinstance(given, dict) else None
    if value is None:
        return ""
    if type(value) not in (str, int):
        raise ValueError("input.session_id must be a string or a whole number")
    if len(str(value).encode()) > MAX_ID:
        raise ValueError(f"input.session_id is over {MAX_ID} bytes")
    return str(value)


def _read_headers(request: Request, headers: dict[bytes, bytes], native_reply: bytes) -> None:
    request.correlation_id = _read_id(request, headers, CORRELATION_ID)
    request.dispatch_id = _read_id(request, headers, DISPATCH_ID)
    request.key = _read_id(request, headers, IDEMPOTENCY_KEY) or request.correlation_id
    request.tenant = _read_name(request, headers, TENANT)
    request.env = _read_name(request, headers, ENV)

    if reply_to := headers.get(REPLY_TO.lower(), native_reply):
        if len(reply_to) <= MAX_REPLY_TO and _INBOX.fullmatch(reply_to):
            request.reply_to = reply_to
            request.stream = headers.get(STREAM.lower(), b"").lower() == b"true"
        else:
            request.fault = f"Aw-Reply-To must be a subject under _INBOX., of at most {MAX_REPLY_TO} bytes."
    request.on_park = _read_choice(request, headers, ON_PARK, ("answer", "wait"))
    request.on_busy = _read_choice(request, headers, ON_BUSY, ("queue", "interrupt"))
    request.retry, request.watched = read_retry(headers), WATCHED.lower() in headers
    request.asked_by = tuple(headers.get(ASKED_BY.lower(), b"")[:256].decode("latin-1").split())
    if b"traceparent" in headers:
        names = (b"traceparent", b"tracestate")
        request.trace = {name.decode(): headers[name].decode("latin-1") for name in names if name in headers}


def _read_choice(request: Request, headers: dict[bytes, bytes], name: bytes, choices: tuple[str, str]) -> str:
    if (choice := headers.get(name.lower(), b"").decode("latin-1").lower()) in ("", *choices):
        return choice
    request.fault = f"{name.decode()} must be {' or '.join(choices)}."
    return ""


def _read_id(request: Request, headers: dict[bytes, bytes], name: bytes) -> str:
    if (value := headers.get(name.lower())) is None:
        return ""
    if b"\r" in value or b"\n" in value:
        request.fault = f"{name.decode()} has a line break."
        return ""
    if name != IDEMPOTENCY_KEY and len(value) <= _MAX_ECHO:
        request.echo.append((name, value))
    if len(value) > MAX_ID:
        request.fault = f"{name.decode()} is over {MAX_ID} bytes."
        return ""
    try:
        return value.decode()
    except UnicodeDecodeError:
        request.fault = f"{name.decode()} is not UTF-8."
        return ""


def _read_name(request: Request, headers: dict[bytes, bytes], name: bytes) -> str:
    if NAME.fullmatch(value := headers.get(name.lower(), b"default")):
        request.echo.append((name, value))
        return value.decode()
    _read_id(request, headers, name)  # The response still echoes the value, if it can.
    request.fault = f"{name.decode()} must be 1 to 128 letters, digits, dots, dashes or underscores."
    return ""


def _explain(error: ValidationError) -> str:
    first = error.errors(include_url=False)[0]
    if first["type"] == "json_invalid":
        return f"The body is not JSON in UTF-8: {first['ctx']['error']}."
    return f"{first['loc'][0]}: {first['msg']}." if first["loc"] else "The body must be a JSON object."


def _object_in(body: bytes) -> dict[str, Any]:
    try:
        fields = from_json(body)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _outline(body: bytes) -> dict[str, Any]:
    """Extract the fields that `_salvage` needs from a body that has too many values to parse."""
    found = {
        (depth, name): value for depth, name, value in find_scalars(body, "mode", "deadline_ms", "session_id")
    }
    outer = {name: value for (depth, name), value in found.items() if depth == 1}
    return outer | {"input": {"session_id": found.get((2, "session_id"))}}


def _salvage(fields: dict[str, Any]) -> dict[str, Any]:
    """Keep the fields of an invalid request that say whether to send a refusal, and which session it belongs to."""
    deadline = fields.get("deadline_ms")
    deadline = deadline if type(deadline) is int and deadline >= 0 else None
    return {"target": "", "mode": fields.get("mode"), "input": fields.get("input"), "deadline_ms": deadline}
