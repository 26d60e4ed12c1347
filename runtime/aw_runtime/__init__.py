"""Runs the turns of an LLM agent. Needs neither NATS nor Redis."""

from aw_runtime.agent import Agent
from aw_runtime.core.approvals import Approval
from aw_runtime.core.messages import (
    Attachment,
    ContextTooLong,
    Message,
    Model,
    ModelAnswer,
    ModelError,
    ModelRequest,
    ToolCall,
)
from aw_runtime.core.result import TurnResult
from aw_runtime.core.resume import InvalidResume
from aw_runtime.engine.hooks import Rejected
from aw_runtime.engine.tool_types import ToolContext, ToolError, Wait, in_eval
from aw_runtime.engine.tools import tool
from aw_runtime.session import Session

__all__ = [
    "Agent",
    "Approval",
    "Attachment",
    "ContextTooLong",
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
    "Wait",
    "in_eval",
    "tool",
]
