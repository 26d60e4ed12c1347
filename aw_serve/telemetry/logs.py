"""Logs go to standard error: JSON lines, or text on a terminal."""

import asyncio
import io
import logging
import sys
from datetime import UTC, datetime
from typing import Any, BinaryIO, cast

import structlog
from pydantic_core import to_json

from aw_runtime.engine.faults import locate, scrub
from aw_serve.settings import Settings


def configure(settings: Settings) -> None:
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    factory: Any
    processors: list[Any]
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        console = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), repr_native_str=True, sort_keys=False
        )
        processors = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            console,
        ]
        factory = structlog.WriteLoggerFactory(sys.stderr)
    else:
        processors, factory = [_json], structlog.BytesLoggerFactory(cast(BinaryIO, _Batched()))
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=factory,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=level, handlers=[_Forward()])
    logging.captureWarnings(True)
    # These quote addresses, requests and responses.
    for name in ("aiohttp", "anthropic", "httpcore2", "httpx2", "mcp", "nats", "openai", "redis"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _json(_logger: object, level: str, event: dict[str, Any]) -> bytes:
    event["level"], event["timestamp"] = level, datetime.now(UTC)
    return to_json(event, ensure_ascii=True, fallback=repr)


class _Batched:
    """Standard error, flushed once for each tick of the event loop: a write for each line shows in a short turn."""

    def __init__(self) -> None:
        self._stream = sys.stderr.buffer
        if isinstance(self._stream, io.FileIO):  # As under PYTHONUNBUFFERED
            self._stream = io.BufferedWriter(io.FileIO(self._stream.fileno(), "w", closefd=False))
        self.write, self._flush_due_in = self._stream.write, cast(object, None)

    def flush(self) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self._stream.flush()
            return
        if self._flush_due_in is not loop:
            self._flush_due_in = loop
            loop.call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self._flush_due_in = None
        self._stream.flush()


class _Forward(logging.Handler):
    """Gives what libraries and packs log the same form as the rest."""

    def emit(self, record: logging.LogRecord) -> None:
        error = {"error": locate(record.exc_info[1])} if record.exc_info and record.exc_info[1] else {}
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        structlog.get_logger().log(
            level, "log", source=record.name, message=scrub(record.getMessage()), **error
        )
