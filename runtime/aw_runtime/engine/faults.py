"""Describes an exception for the journal, without the secrets that its text may hold."""

import os
import re
import traceback
from collections.abc import Callable
from pathlib import Path

from aw_runtime.core.tokens import without_tokens
from aw_runtime.core.values import clean

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL(?!S_DIR$)", re.IGNORECASE)
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=bearer )\S+|\bsk-[\w*-]+"
    r"|(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[^\s&'\"]+",
    re.IGNORECASE,
)
_named_secrets: set[str] = set()


def keep_secret(value: str) -> str:
    """Have `scrub` hide a value whose variable may not be named like a secret."""
    _named_secrets.add(value)
    return value


def scrub(text: str) -> str:
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)} | _named_secrets
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 6:
            text = text.replace(secret, "***")
    return clean(_SECRET_SHAPE.sub("***", without_tokens(text[:3000])[:2000]))


def locate(error: BaseException) -> str:
    """The exception's class and where it was raised. This quotes nothing, and so is safe to log."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def text_of(error: BaseException) -> str:
    """An exception's text, or its class's name if a user's `__str__` fails."""
    try:
        return str(error)
    except BaseException:
        return type(error).__name__


def first_of(error: BaseException) -> BaseException:
    """The exception, or the first exception inside it if it is a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException, mask: Callable[[str], str] = str) -> str:
    """The exception's class, place and scrubbed text. The text may quote a user."""
    error = first_of(error)
    return f"{locate(error)}: {scrub(mask(text_of(error)))}"
