"""The charts of the report and of `compare`, as SVG. Colours come from a style sheet, by the class of each series."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby, pairwise
from typing import Any

import numpy as np

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 44, 344, 14, 152
MAX_POINTS = 1000
_OWN_STYLE = (  # for a chart that is a file of its own
    "svg{background:#fff;font:10px sans-serif}text{fill:#555}.grid{stroke:#e4e4e4}"
    ".run{fill:#1f66b3;stroke:#1f66b3}.base{fill:#6662}.base .mean{stroke:#666;stroke-dasharray:4 3}"
)


@dataclass(frozen=True)
class Series:
    label: str
    style: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: int
    end: int
    ticks: list[float]
    percent: bool

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def label(self, value: float, digits: int = 6) -> str:
        if self.percent:
            return f"{100 * value:.{digits}g}%"
        for size, suffix in ((1e6, "M"), (1e3, "k")):
            if 10 * size <= abs(value) < 1e10:
                return f"{value / size:.{digits}g}{suffix}"
        return f"{value:.{digits}g}".replace("e-0", "e-").replace("-", "−")


class _LogAxis(_Axis):
    def __call__(self, value: float) -> float:
        return round(self.start + math.log(value / self.low, self.high / self.low) * (self.end - self.start), 1)


def _axis(low: float, high: float, *, vertical: bool, percent: bool = False, whole: bool = False) -> _Axis:
    """Ticks at round numbers. A vertical axis grows to the nearest ones."""
    if high - low <= 1e-5 * abs(high):
        margin = 1 if whole else abs(high) / 10 or 1
        low, high = (low - margin if low else 0), high + margin
    rough = (high - low) / (4 if vertical else 5)
    step = next(size for unit in (1, 2, 5, 10) if (size := unit * 10 ** math.floor(math.log10(rough))) >= rough * 0.999)
    step = max(step, 1) if whole else step
    if vertical:
        low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
    ticks = [float(index * step) for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return _Axis(low, high, *((BOTTOM, TOP) if vertical else (LEFT, RIGHT)), ticks, percent)


def _frame(y: _Axis, ticks: Sequence[tuple[float, str]], x_label: str) -> list[str]:
    frame = [f'<path class="grid" d="M{LEFT} {y(tick)}H{RIGHT}"/>' for tick in y.ticks]
    frame += [f'<text x="{LEFT - 6}" y="{y(tick) + 3.5}" text-anchor="end">{y.label(tick)}</text>' for tick in y.ticks]
    frame += [f'<text x="{at}" y="{BOTTOM + 16}" text-anchor="middle">{escape(label)}</text>' for at, label in ticks]
    return [*frame, f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>']


def _svg(
    x: _Axis, y: _Axis, x_label: str, marks: list[str], rule: tuple[float, str] | None, values: list[tuple[float, str]]
) -> str:
    """`values` holds what the page reads out at each place along the x axis."""
    parts = _frame(y, [(x(tick), x.label(tick)) for tick in x.ticks], x_label) + marks
    if rule:
        at = x(rule[0])
        beside = f'x="{at + 5}"' if at < 0.7 * WIDTH else f'x="{at - 5}" text-anchor="end"'
        parts += [
            f'<path class="rule" d="M{at} 2V{BOTTOM}"/>',
            f'<text class="rule" {beside} y="10">{escape(rule[1])}</text>',
        ]
    data = escape(json.dumps(values, ensure_ascii=False, separators=(",", ":")))
    label = f"A chart by {escape(x_label)}. The arrow keys read out its values."
    opening = f'<svg class="chart" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}" tabindex="0"'
    return f'{opening} data-marks="{data}">{"".join(parts)}</svg>'


def thin(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The finite points. Of too many, the lowest and the highest of each stretch stay, so that no spike is lost."""
    finite = [point for point in points if math.isfinite(point[1])]
    if len(finite) <= MAX_POINTS:
        return finite
    values, kept = np.array([value for _, value in finite]), {0, len(finite) - 1}
    for stretch in np.array_split(np.arange(len(finite)), MAX_POINTS // 2 - 1):
        kept |= {int(stretch[values[stretch].argmin()]), int(stretch[values[stretch].argmax()])}
    return [finite[index] for index in sorted(kept)]


def lines(
    series: Sequence[Series],
    x_label: str,
    *,
    x_percent: bool = False,
    y_percent: bool = False,
    from_zero: bool = False,
    rule: tuple[float, str] | None = None,
) -> str:
    drawn = [(line, points) for line in series if (points := thin(line.points))]
    xs = [at for line in series for at, _ in line.points]
    ys = [value for _, points in drawn for _, value in points] or [0]
    x = _axis(0, max(xs), vertical=False, percent=x_percent, whole=not x_percent)
    y = _axis(min(0, *ys) if from_zero else min(ys), max(ys), vertical=True, percent=y_percent)
    marks, said = [], dict[float, list[str]]()
    for line, points in drawn:
        path = "L".join(f"{x(at)} {y(value)}" for at, value in points)
        if "validation" in line.style:
            dots = "".join(
                f'<path class="diamond" d="M{x(at)} {y(value) - 4.5:.1f}l4.5 4.5-4.5 4.5-4.5-4.5z"/>'
                for at, value in points
            )
        else:
            dots = "".join(f'<circle cx="{x(at)}" cy="{y(value)}" r="2"/>' for at, value in points if len(points) <= 16)
        marks.append(f'<g class="{line.style}"><path class="line" d="M{path}"/>{dots}</g>')
        for at, value in points:
            said.setdefault(at, []).append(f"{line.label} {y.label(value, 4)}")
    places = {at: x.label(at, 4) if x_percent else f"{at:,.0f}" for at in sorted(said)}
    values = [(x(at), f"{x_label} {place}: {', '.join(said[at])}") for at, place in places.items()]
    return _svg(x, y, x_label, marks, rule, values)


def intervals(points: Sequence[tuple[str, Any]], base: Any, x_label: str, y_label: str) -> str:
    """A file of its own that shows shares, each with `value`, `low` and `high`, against the base's.

    Labels are evenly spaced, since sweeps are often geometric or not numeric. Points of one label sit side by side.
    """
    shares = [base, *(share for _, share in points)]
    y = _axis(min(share.low for share in shares), max(share.high for share in shares), vertical=True, percent=True)
    groups = [(label, [share for _, share in group]) for label, group in groupby(points, lambda point: point[0])]
    slot = (RIGHT - LEFT) / len(groups)
    ticks = [(round(LEFT + slot * (index + 0.5), 1), label) for index, (label, _) in enumerate(groups)]
    parts = _frame(y, ticks, x_label)
    parts += [
        f'<text x="{LEFT}" y="8">{escape(y_label)}, with 95% intervals; the dashed line is the base</text>',
        f'<g class="base"><title>base: {base}</title><path d="M{LEFT} {y(base.low)}H{RIGHT}V{y(base.high)}H{LEFT}Z"/>',
        f'<path class="mean" d="M{LEFT} {y(base.value)}H{RIGHT}"/></g>',
    ]
    for (centre, label), (_, group) in zip(ticks, groups, strict=True):
        for place, share in enumerate(group):
            x = round(centre + (place - (len(group) - 1) / 2) * min(8, 0.6 * slot / len(group)), 1)
            parts.append(f'<g class="run"><title>{escape(label)}: {share}</title>')
            parts.append(
                f'<path d="M{x} {y(share.low)}V{y(share.high)}"/><circle cx="{x}" cy="{y(share.value)}" r="2.5"/></g>'
            )
    size = f'width="{2 * WIDTH}" height="{2 * HEIGHT}" viewBox="0 -4 {WIDTH} {HEIGHT + 4}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{_OWN_STYLE}</style>', *parts, "</svg>\n"]
    )


def histogram(
    edges: Sequence[float],
    counts: dict[str, Sequence[int]],
    x_label: str,
    *,
    x_percent: bool = False,
    logarithmic: bool = False,
    rule: tuple[float, str] | None = None,
) -> str:
    """Bars of each series' shares, side by side in each bin. `counts` is keyed by style."""
    x = _axis(edges[0], edges[-1], vertical=False, percent=x_percent, whole=edges[-1] > 1)
    shares = [count / sum(bins) for bins in counts.values() for count in bins if count]
    y = _axis(0, max(shares), vertical=True, percent=True)
    if logarithmic:
        ticks = [10.0**power for power in range(math.ceil(math.log10(min(shares))) - 1, 1)]
        y = _LogAxis(ticks[0], 1, BOTTOM, TOP, ticks, percent=True)
    marks = []
    for index, (style, bins) in enumerate(counts.items()):
        for (low, high), count in zip(pairwise(edges), bins, strict=True):
            width, top = (x(high) - x(low) - 1) / len(counts), y(count / sum(bins)) if count else BOTTOM
            marks.append(
                f'<rect class="{style}" x="{x(low) + 0.5 + index * width:.1f}" y="{top}" width="{width:.1f}" '
                f'height="{BOTTOM - top:.1f}"/>'
            )
    values = []
    for place, (low, high) in enumerate(pairwise(edges)):
        found = ", ".join(f"{bins[place]:,}" + f" {style}" * (len(counts) > 1) for style, bins in counts.items())
        values.append((x((low + high) / 2), f"{x_label} {x.label(low)} to {x.label(high)}: {found}"))
    return _svg(x, y, x_label, marks, rule, values)
