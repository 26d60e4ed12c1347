"""The `end_conversation` tool. A call to it is never made or recorded: it becomes the turn's reply."""

from aw_runtime.core.messages import ModelAnswer, ModelRequest, ToolSchema

END_CONVERSATION = ToolSchema(
    "end_conversation",
    "End the conversation, once the user has what they came for or says goodbye. Don't call it while they "
    "still need help, or when a tool has failed: say what failed instead.",
    {
        "type": "object",
        "properties": {"final_message": {"type": "string", "description": "Your last words to the user."}},
    },
)


def take_final_message(request: ModelRequest, answer: ModelAnswer) -> bool:
    """Whether the answer ends the conversation. If so, its final message replaces its text and its calls."""
    name = END_CONVERSATION.name
    call = next((call for call in answer.tool_calls if call.name == name), None)
    if not call or answer.stop != "complete" or all(tool.name != name for tool in request.tools):
        return False
    words = call.args.get("final_message") if isinstance(call.args, dict) else None
    answer.text = words if isinstance(words, str) and words.strip() else answer.text
    answer.tool_calls, answer.reasoning, answer.parts = [], None, None
    return True
