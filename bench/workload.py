"""The realistic turn's data. This module imports nothing of ours, so that the peers can share it."""

SYSTEM_PROMPT = "You answer for a shop that sells lamps, and are exact about dates and amounts. " * 25
QUESTION = "Where is my order A-1001? It was due on Tuesday."
ARGUMENTS = {"order": "A-1001"}
RESULT = {"order": "A-1001", "status": "shipped", "carrier": "Post", "expected": "Thursday", "items": 2}
WORDS = [f"reply{number} " for number in range(150)]
REPLY = "".join(WORDS)
EARLIER_TURNS = 20
TOOL_NAMES = [f"desk_{number}" for number in range(10)]
DESCRIPTION = "Find out one thing about an order from the warehouse's records. " * 2
MODELS = {"chat": "gpt-4o-mini", "responses": "gpt-5.6", "anthropic": "claude-sonnet-5-5"}
PARAMETERS = {
    "type": "object",
    "properties": {"order": {"type": "string", "description": "Its number."}, "in_full": {"type": "boolean"}},
    "required": ["order"],
}
