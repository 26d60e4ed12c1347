"""Renders templates. Every value is treated as text: markup is escaped, and control characters are made visible."""

import re
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from aw_runtime.core.parks import iso
from aw_runtime.core.values import as_text
from aw_serve.console.auth import visit_of
from aw_serve.console.pages.markdown import markdown
from aw_serve.queries.costs import Cost
from aw_serve.queries.text import json_text, safe, when

_STATUSES = {
    "tool_failed": ("A tool failed", "warn"),
    "with_human": ("With a person", "warn"),
    "running": ("Running", "busy"),
    "completed": ("Completed", "good"),
    "cancelled": ("Cancelled", "plain"),
    "max_turn_requests": ("Out of steps", "warn"),
    "lost": ("Lost while parked", "bad"),
    "error": ("Failed", "bad"),
    "timeout": ("Timed out", "bad"),
    "token_budget_exceeded": ("Over its limit", "bad"),
    "parked: approval_required": ("Needs approval", "warn"),
    "parked: budget_exceeded": ("Out of budget", "warn"),
    "parked: needs_reconciliation": ("Needs checking", "bad"),
    "parked: waiting": ("Waiting", "busy"),
}


def words(name: str) -> str:
    """Turn an identifier such as `order_id` or `orderId` into "Order id"."""
    return re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().capitalize() or name


def duration(seconds: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.0f} ms"


def money(cost: Cost) -> str:
    return cost.words("${:,.4f}" if cost.usd and cost.usd < 1 else "${:,.2f}")


def amount(number: float) -> str:
    """With no exponent, as 0.00005 and not 5e-05."""
    return f"{Decimal(str(number)):f}"


def pretty(value: Any) -> str:
    return value if isinstance(value, str) else json_text(value, 2)


def brief(value: Any) -> str:
    text = as_text(value)
    return text if len(text) <= 500 else f"{text[:500]}\u2026"


def link(path: str, **query: Any) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{path}?{given}" if given else path


def _as_text(value: Any) -> Any:
    """Make control characters visible. A value that a form must submit unchanged bypasses this with the filter `e`."""
    return safe(value.replace("\r\n", "\n"), lines=True) if type(value) is str else value


_templates = Environment(
    loader=PackageLoader("aw_serve.console"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {"words": words, "duration": duration, "money": money, "pretty": pretty, "iso": iso}
_templates.filters |= {
    "brief": brief,
    "when": when,
    "number": "{:,}".format,
    "markdown": markdown,
    "amount": amount,
}
_templates.filters |= {"pair": lambda name: (name, name), "named": lambda name: (name, words(name))}
_templates.globals |= {
    "cost_of": Cost,
    "link": link,
    "status_of": lambda name: _STATUSES.get(name, (words(name), "bad")),
}


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    visit = visit_of(request)
    around = {"user": visit.user, "csrf": visit.csrf, "path": request.scope["path"], "method": request.method}
    around["nats_is_away"] = request.app.state.backend.nats_is_away
    return HTMLResponse(_templates.get_template(template).render(around | values), status)
