"""The service: it joins the bridge, the ledger and the runtime."""

from aw_serve.service import serve
from aw_serve.settings import Settings, SettingsError

__all__ = ["Settings", "SettingsError", "serve"]
