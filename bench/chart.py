"""The realistic turn's CPU figures, as a bar chart in SVG."""

from html import escape

_LEFT, _BARS, _ROW = 250, 390, 28
_PREFIX = "CPU, realistic: "


def chart(figures: dict[str, float]) -> str:
    bars = {
        name.removeprefix(_PREFIX).removesuffix(" (ms)"): value
        for name, value in figures.items()
        if name.startswith(_PREFIX)
    }
    height, longest = 50 + _ROW * len(bars), max(bars.values(), default=1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" style="font: 13px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">CPU for one realistic turn, in ms. Less is better.</text>',
    ]
    for row, (name, value) in enumerate(bars.items()):
        top, width = 40 + _ROW * row, value / longest * _BARS
        colour = "#1f6feb" if name.startswith("aw-serve") else "#9aa4b2"
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{top + 14}">{value:,.1f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
