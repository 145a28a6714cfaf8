"""Draws the comparison as a bar chart, with each workload scaled to its fastest system."""

from pathlib import Path
from xml.sax.saxutils import escape

_LEFT, _BAR, _ROW = 215, 400, 17


def write_chart(path: Path, results: dict[str, dict[str, float]]) -> None:
    shapes = ['<text x="10" y="20" font-weight="bold">Training, thousands of examples per second</text>']
    y = 34
    for work, rates in results.items():
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{escape(work)}</text>')
        for number, (system, rate) in enumerate(rates.items()):
            width, colour = _BAR * rate / max(rates.values()), "#9aa5b1" if number else "#1f6feb"
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(system)}</text>',
                f'<rect x="{_LEFT}" y="{y + 1}" width="{width:.1f}" height="{_ROW - 3}" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.1f}" y="{y + 12}">{rate / 1000:,.0f}</text>',
            ]
            y += _ROW
        y += _ROW // 2
    size = f'width="{_LEFT + _BAR + 55}" height="{y}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    path.write_text("\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))
