"""Makes what models and user code hand us fit for the journal: it must always read back."""

from typing import Any

from pydantic_core import from_json, to_json


def clean(text: str) -> str:
    """Replace lone surrogates, which JSON can't carry."""
    return text.encode(errors="replace").decode()


def jsonable(value: Any) -> Any:
    """A copy in plain JSON types. Raises ValueError if there is none."""
    # The wrapping leaves room, under the parser's depth limit, for the event or response around it.
    wrapped = to_json([[[[[[value]]]]]], inf_nan_mode="null", fallback=str)
    return from_json(wrapped)[0][0][0][0][0][0]


def parse_json(text: str) -> Any:
    return jsonable(from_json(clean(text), allow_inf_nan=False))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def cut(result: Any, limit: int) -> Any:
    """A tool's result as it is recorded: plain JSON, or the start of its text if that is too long."""
    try:
        result = jsonable(result)
    except ValueError:
        return f"The tool finished, but its result ({type(result).__name__}) can't be written as JSON."
    text = as_text(result)
    return result if len(text) <= limit else f"{text[:limit]}\n[cut: {limit} of {len(text)} characters shown]"
