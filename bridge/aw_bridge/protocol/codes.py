"""What each `error.code` means, for the OpenAPI document and the manual."""

ERROR_CODES = {
    "invalid_request": "A header, the body or an attachment is wrong. The message names the field.",
    "agent_not_found": "This tenant has no such agent.",
    "invoke_failed": (
        "The provider failed, a hook or `on_tool_error` stopped the turn, the pack won't load,"
        " or the session's record is damaged."
    ),
    "invalid_output": "No reply fitted `output_schema`.",
    "refused": "The model or its provider's filter declined. `reply` has its words, if any.",
    "guardrail_denied": "A guardrail denied the user's text or the agent's. `output.guardrail` says which.",
    "context_too_long": "This turn is more than the model can read, even with no history.",
    "max_iterations": "The turn reached `limits.max_iter`. `reply` is an apology.",
    "timeout": "The turn reached `limits.timeout`, or the request's deadline.",
    "token_budget_exceeded": "The tenant has reached its daily cap on tokens or cost.",
    "approval_required": "The run is parked until a person decides on a call.",
    "budget_exceeded": "The run is parked until a person extends a budget.",
    "needs_reconciliation": "The run is parked until a person says whether a write happened.",
    "waiting": "The run is parked until a tool's result comes, as by a webhook.",
    "park_expired": "Nobody resumed the run in time.",
    "not_found": "This tenant and env have no such run.",
    "invalid_resume": (
        "There is no such park or token, the input doesn't fit it, the decision is someone else's,"
        " or the call can no longer be made. Nothing was changed."
    ),
    "cancelled": "`aw.cancel`, `aw.forget` or a new message ended the run.",
    "needs_force": "The retry of a dead letter may repeat a write, so it needs `--force`.",
    "rate_limited": "The tenant has its `max_queued` requests waiting.",
    "session_busy": "The session has too many requests waiting.",
    "overloaded": "In core mode, the replica has too many requests waiting, or is stopping.",
    "response_too_large": "The reply alone is over NATS's `max_payload`. The message has the run's id.",
}
