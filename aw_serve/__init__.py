"""The service: it joins the bridge, the ledger and the runtime."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aw_serve.replica import serve
    from aw_serve.settings import Settings, SettingsError

__all__ = ["Settings", "SettingsError", "serve"]


def __getattr__(name: str) -> Any:
    """Imports late, so that `__main__` can catch signals before the slow imports."""
    if name not in __all__:
        raise AttributeError(f"module 'aw_serve' has no attribute {name!r}")
    return getattr(
        importlib.import_module("aw_serve.replica" if name == "serve" else "aw_serve.settings"), name
    )
