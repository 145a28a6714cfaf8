"""Markup and line charts. Pages are built as element trees, so no text can be taken for markup."""

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

_WIDTH, _HEIGHT = 360, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 346, 10, 236


def tag(name: str, content: "str | list[Element]" = "", /, **attributes: object) -> Element:
    """`class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    element = Element(
        name, {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    )
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(content)
    return element


def _ticks(values: np.ndarray, whole: bool) -> np.ndarray:
    """A few round numbers whose range covers the values."""
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-6 * abs(high):
        margin = 1 if whole else abs(high) / 20 or 1
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, whole)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
    return np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1) * step


def line_chart(
    title: str,
    axes: tuple[str, str],
    series: Mapping[str, np.ndarray],
    *,
    diagonal: bool = False,
    dots: bool = True,
    marked_x: float | None = None,
) -> Element:
    """Each series is rows of (x, y). With a `diagonal` both axes have one scale; otherwise x is a count."""
    points = np.concatenate(list(series.values()))
    across = _ticks(points, False) if diagonal else _ticks(points[:, 0], True)
    up = across if diagonal else _ticks(points[:, 1], False)

    def x(value: float) -> float:
        return round(float(np.interp(value, across[[0, -1]], [_LEFT, _RIGHT])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, up[[0, -1]], [_BOTTOM, _TOP])), 1)

    parts = [tag("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick), class_="grid") for tick in up]
    parts += [tag("text", f"{tick:.6g}", x=_LEFT - 6, y=y(tick) + 4, text_anchor="end") for tick in up]
    parts += [tag("text", f"{tick:.6g}", x=x(tick), y=_BOTTOM + 16, text_anchor="middle") for tick in across]
    parts += [
        tag("text", axes[0], x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8, text_anchor="middle"),
        tag(
            "text",
            axes[1],
            transform=f"translate(11 {(_TOP + _BOTTOM) / 2}) rotate(-90)",
            text_anchor="middle",
        ),
    ]
    if diagonal:
        parts.append(tag("line", x1=_LEFT, y1=_BOTTOM, x2=_RIGHT, y2=_TOP, class_="guide"))
    if marked_x is not None:
        parts.append(tag("line", x1=x(marked_x), x2=x(marked_x), y1=_TOP, y2=_BOTTOM, class_="guide"))
    legend = []
    for number, (name, rows) in enumerate(series.items()):
        drawn = [tag("polyline", points=" ".join(f"{x(a)},{y(b)}" for a, b in rows))]
        if dots:
            drawn += [
                tag("circle", [tag("title", f"{a:.4g}, {b:.4g}")], cx=x(a), cy=y(b), r=3) for a, b in rows
            ]
        parts.append(tag("g", drawn, class_=f"series{number % 4}"))
        legend.append(tag("span", name, class_=f"key series{number % 4}"))
    picture = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", [tag("figcaption", title), picture, *(legend if len(legend) > 1 else [])])
