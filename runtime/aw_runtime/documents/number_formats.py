"""Formats a spreadsheet's value as its number format shows it: 0.19 under `0%` is 19%.

openpyxl gives a cell's format, but doesn't apply it. Dates are written in ISO 8601, since 03/04 is ambiguous.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|[0#?](?:[0#?,.]*[0#?,])?|\.[0#?]+|General|.', re.IGNORECASE)
_UNSUPPORTED = re.compile(r"[eE][+-][0#]|[?#]/[?#\d]")
"""Formats with an exponent or a fraction. Their values are written in full."""
_CONDITION = re.compile(r"\[([<>=]+)(-?[\d.]+)\]")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def as_shown(value: object, number_format: str = "General") -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(Decimal(f"{value:.15g}" if isinstance(value, float) else value), number_format)
        case datetime():
            return _datetime(value, number_format)
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * bool(seconds)
        case time():
            return value.isoformat("seconds" if value.second else "minutes")
        case date():
            return value.isoformat()
    return str(value)


def _datetime(value: datetime, number_format: str) -> str:
    shown = {token.lower() for token in _sections(number_format)[0]}
    day = f"{value:%Y-%m-%d}" + f" ({value:%A})" * ("ddd" in number_format.lower())
    day = day if "d" in shown else f"{value:%Y-%m}" if "y" in shown else ""
    return f"{day} {as_shown(value.time()) if 'h' in shown else ''}".strip() or value.date().isoformat()


def _number(value: Decimal, number_format: str) -> str:
    sections = _sections("General" if _UNSUPPORTED.search(number_format) else number_format)
    tokens = _section_for(value, sections)
    # A negative number's own section may mark it only by a colour.
    sign = "-" * (value < 0 and (tokens is sections[0] or not {"-", "("} & {*"".join(map(_literal, tokens))}))
    value = abs(value) * 100 ** tokens.count("%")
    places = [number for number, token in enumerate(tokens) if _is_digits(token)]
    pieces = [
        f"{value.normalize(_EXACT):f}" if t.lower() in ("general", "@") else _literal(t) for t in tokens
    ]
    if places:  # Several groups of digits, as in 000-0000, show one number. It fills them from the right.
        digits = _digits(value, "".join(tokens[place] for place in places))
        for place in reversed(places[1:]):
            digits, pieces[place] = digits[: -len(tokens[place])], digits[-len(tokens[place]) :]
        pieces[places[0]] = digits
    return sign + "".join(pieces).strip()


def _section_for(value: Decimal, sections: list[list[str]]) -> list[str]:
    """Choose a format's section: by a condition such as [>=100], or else positive, negative and zero in that
    order.
    """
    conditions = [_CONDITION.search("".join(tokens)) for tokens in sections]
    if not any(conditions):
        own = 1 if value < 0 else 2 if value == 0 else 0
        return sections[own if own < len(sections) else 0]
    for tokens, condition in zip(sections, conditions, strict=True):
        if not condition or "=><"[int(value.compare(Decimal(condition[2])))] in condition[1]:
            return tokens
    return ["General"]


def _digits(value: Decimal, pattern: str) -> str:
    thousands = len(pattern) - len(pattern := pattern.rstrip(","))  # Each comma at the end divides by 1,000.
    whole, _, fraction = pattern.partition(".")
    rounded = value.scaleb(-3 * thousands).quantize(Decimal(1).scaleb(-len(fraction)), context=_EXACT)
    before, _, after = f"{rounded:{',' * (',' in whole)}f}".partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return before.lstrip("0").zfill(whole.count("0") or bool(rounded)) + f".{after}" * bool(after)


def _is_digits(token: str) -> bool:
    return token[0] in "0#?" or (token[0] == "." and len(token) > 1)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # A currency and its locale, as in [$€-407].
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # A colour, or padding.
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


@lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections
