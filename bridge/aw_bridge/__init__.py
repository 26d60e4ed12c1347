"""The NATS side of aw-serve: the worker's transport, and a client for callers."""

from aw_bridge.client.client import Client
from aw_bridge.connection.errors import Unavailable
from aw_bridge.protocol.responses import LiveEvent, Response

__all__ = ["Client", "LiveEvent", "Response", "Unavailable"]
