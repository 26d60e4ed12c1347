"""The NATS side of aw-serve: the worker's transport, and a client for callers."""

from aw_bridge.client import Client
from aw_bridge.responses import LiveEvent, Response
from aw_bridge.socket import Unavailable

__all__ = ["Client", "LiveEvent", "Response", "Unavailable"]
