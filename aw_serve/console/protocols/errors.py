"""Gives a problem the form that its route's clients can read."""

from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse, PlainTextResponse

from aw_bridge.protocol.responses import failure
from aw_serve.console.problems import Problem

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}, 503: {"Retry-After": "2"}}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_of(code: str, message: str, status: int) -> dict[str, Any]:
    """An error as OpenAI's API has it."""
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"message": message, "type": kind, "param": None, "code": code}


def is_openai(path: str) -> bool:
    return path.startswith(("/v1/chat/", "/v1/models"))


def api_failure(path: str, problem: Problem) -> Response:
    status, headers = problem.status, _HEADERS.get(problem.status, {})
    if path.startswith("/v1/ai-sdk/"):  # `useChat` makes the body its error's message.
        return PlainTextResponse(problem.message, status, headers)
    if is_openai(path):
        retry = {"X-Should-Retry": str(problem.retryable).lower()}
        return JSONResponse(
            {"error": error_of(problem.code, problem.message, status)}, status, headers | retry
        )
    body = failure(problem.code, problem.message, retryable=problem.retryable)
    return Response(body, status, headers, "application/json")
