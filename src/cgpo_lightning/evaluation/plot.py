"""Accuracy against a swept option, as SVG."""

import math
from collections.abc import Sequence
from html import escape

from cgpo_lightning.evaluation.statistics import Accuracy

WIDTH, HEIGHT = 640, 400
LEFT, RIGHT, TOP, BOTTOM = 64, 590, 20, 340
RUN_COLOUR, BASE_COLOUR = "#1f66b3", "#666666"


def accuracy_plot(option: str, points: Sequence[tuple[str, Accuracy]], base: Accuracy) -> str:
    """Values are evenly spaced, since sweeps are often geometric or not numeric. Runs of one value sit side by side."""
    scores = [base, *(score for _, score in points)]
    ticks = _ticks(100 * min(score.low for score in scores), 100 * max(score.high for score in scores))

    def y(fraction: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (100 * fraction - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for tick in ticks:
        parts.append(f'<path d="M{LEFT} {y(tick / 100)}H{RIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(f"{tick:g}", LEFT - 8, y(tick / 100) + 4, "end"))
    parts += [
        f'<g class="base"><title>base: {base}</title>',
        f'<path d="M{LEFT} {y(base.low)}H{RIGHT}V{y(base.high)}H{LEFT}Z" fill="{BASE_COLOUR}" opacity="0.12"/>',
        f'<path d="M{LEFT} {y(base.value)}H{RIGHT}" stroke="{BASE_COLOUR}" stroke-dasharray="6 4"/></g>',
        _text("base", RIGHT + 6, y(base.value) + 4, "start"),
    ]
    values = sorted({value for value, _ in points}, key=_order)
    slot = (RIGHT - LEFT) / len(values)
    for index, value in enumerate(values):
        centre = LEFT + slot * (index + 0.5)
        parts.append(_text(value, centre, BOTTOM + 20))
        runs = [score for other, score in points if other == value]
        for place, score in enumerate(runs):
            x = round(centre + (place - (len(runs) - 1) / 2) * min(12, 0.6 * slot / len(runs)), 1)
            parts += [
                f'<g class="run"><title>{escape(value)}: {score}</title>',
                f'<path d="M{x} {y(score.low)}V{y(score.high)}" stroke="{RUN_COLOUR}" stroke-width="1.5"/>',
                f'<circle cx="{x}" cy="{y(score.value)}" r="4" fill="{RUN_COLOUR}"/></g>',
            ]
    parts.append(_text(option, (LEFT + RIGHT) / 2, HEIGHT - 14))
    parts.append(f'<g transform="rotate(-90)">{_text("Accuracy (%), with 95% intervals", -(TOP + BOTTOM) / 2, 20)}</g>')
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _text(text: str, x: float, y: float, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    step = next(step for step in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20) if high - low <= 7 * step)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _order(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value
