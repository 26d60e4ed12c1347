"""Renders an agent's Markdown. HTML stays text, and a picture becomes a link, since fetching it could leak text."""

from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from aw_serve.queries.text import safe

_LINK = Markup('<a href="{}" target="_blank" rel="noopener noreferrer nofollow">')
_parser = MarkdownIt("js-default", {"breaks": True})


def markdown(text: str) -> Markup:
    return Markup(safe(_parser.render(text), lines=True))


def _link(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    return str(_LINK.format(tokens[at].attrs["href"]))


def _picture(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    return f"{_LINK.format(tokens[at].attrs['src'])}{escape(tokens[at].content or 'A picture')}</a>"


def _cell(_: RendererHTML, tokens: Sequence[Token], at: int, *__: Any) -> str:
    """The pages allow no `style`."""
    is_right = tokens[at].attrs.get("style") == "text-align:right"
    return f'<{tokens[at].tag} class="figure">' if is_right else f"<{tokens[at].tag}>"


for _name, _rule in (("link_open", _link), ("image", _picture), ("th_open", _cell), ("td_open", _cell)):
    _parser.add_render_rule(_name, _rule)
