"""Logs go to standard error: JSON lines, or text on a terminal."""

import logging
import sys
from functools import partial

import structlog
from pydantic_core import to_jsonable_python
from structlog.processors import JSONRenderer, TimeStamper, add_log_level
from structlog.typing import Processor

from aw_runtime.engine.faults import locate, scrub
from aw_serve.settings import Settings


def configure(settings: Settings) -> None:
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    renderer: Processor
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        timestamp = TimeStamper("%H:%M:%S", utc=False)
        # `repr_native_str` escapes the control characters in users' text.
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), repr_native_str=True, sort_keys=False
        )
    else:
        timestamp = TimeStamper("iso")
        renderer = JSONRenderer(separators=(",", ":"), default=partial(to_jsonable_python, fallback=repr))
    structlog.configure(
        [add_log_level, timestamp, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=level, handlers=[_Forward()])
    logging.captureWarnings(True)
    # These libraries log addresses, requests and responses, which may hold secrets.
    for name in ("aiohttp", "anthropic", "httpcore2", "httpx2", "mcp", "nats", "openai", "redis"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    for name in ("alembic", "psycopg", "sqlalchemy"):  # A failure of theirs reaches us as an exception.
        logging.getLogger(name).setLevel(logging.CRITICAL)


class _Forward(logging.Handler):
    """Passes standard-library log records, from libraries and packs, to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        error = {"error": locate(record.exc_info[1])} if record.exc_info and record.exc_info[1] else {}
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        structlog.get_logger().log(
            level, "log", source=record.name, message=scrub(record.getMessage()), **error
        )
