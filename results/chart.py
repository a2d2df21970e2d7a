"""The README's chart: groups of horizontal bars, as SVG."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

WIDTH, LEFT, LONGEST, ROW = 790, 190, 440, 24
OURS, THEIRS = "#2f7ed8", "#a9b1bd"


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    is_ours: bool = True


def bar_chart(groups: dict[str, Sequence[Bar]]) -> str:
    """Each group has a title, and a linear scale of its own from 0."""
    shapes, y = [], 4
    for title, bars in groups.items():
        y += 30
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}</text>')
        for bar in bars:
            y += ROW
            length, colour = LONGEST * bar.value / max(each.value for each in bars), OURS if bar.is_ours else THEIRS
            shapes += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(bar.label)}</text>',
                f'<rect x="{LEFT}" y="{y - 14}" width="{length:.1f}" height="18" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.1f}" y="{y}">{escape(bar.text)}</text>',
            ]
        y += 8
    size = f'width="{WIDTH}" height="{y + 12}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1c2330">'
    return "\n".join([start, f'<rect {size} rx="6" fill="#fff"/>', *shapes, "</svg>", ""])
