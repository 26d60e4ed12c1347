"""The base class and field types with which an agent's settings are checked."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def _is_a_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("write the name of the variable that holds the key, such as OPENAI_API_KEY")
    return name


def _holds_no_secret(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(
            "write an address that starts with http:// or https://; variables aren't filled in here"
        )
    if "@" in parts.netloc or parts.query:
        raise ValueError("leave out the password or query, and name the key with api_key_env")
    return url


Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Natural = Annotated[int, Field(ge=0)]
KeyVariable = Annotated[str, AfterValidator(_is_a_name)]
BaseUrl = Annotated[str, AfterValidator(_holds_no_secret)]
