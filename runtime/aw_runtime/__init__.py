"""Runs the turns of an LLM agent. Needs neither NATS nor Redis."""

from aw_runtime.agent import Agent, Rejected
from aw_runtime.model import Message, Model, ModelAnswer, ModelError, ModelRequest, ToolCall
from aw_runtime.result import TurnResult
from aw_runtime.resume import InvalidResume
from aw_runtime.session import Session
from aw_runtime.tools import ToolContext, ToolError, tool

__all__ = [
    "Agent",
    "InvalidResume",
    "Message",
    "Model",
    "ModelAnswer",
    "ModelError",
    "ModelRequest",
    "Rejected",
    "Session",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "TurnResult",
    "tool",
]
