"""Line charts and histograms as SVG. Colours come from the page's style sheet, by the class of each series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise

import numpy as np

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 44, 344, 14, 152
MAX_POINTS = 200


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


def _svg(x: _Axis, y: _Axis, x_label: str, marks: list[str], rule: tuple[float, str] | None) -> str:
    frame = [f'<path class="grid" d="M{LEFT} {y(tick)}H{RIGHT}"/>' for tick in y.ticks]
    frame += [f'<text x="{LEFT - 6}" y="{y(tick) + 3.5}" text-anchor="end">{y.label(tick)}</text>' for tick in y.ticks]
    frame += [f'<text x="{x(tick)}" y="{BOTTOM + 16}" text-anchor="middle">{x.label(tick)}</text>' for tick in x.ticks]
    frame.append(f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{escape(x_label)}</text>')
    if rule:
        at = x(rule[0])
        beside = f'x="{at + 5}"' if at < 0.7 * WIDTH else f'x="{at - 5}" text-anchor="end"'
        marks = [*marks, f'<path class="rule" d="M{at} 2V{BOTTOM}"/>']
        marks.append(f'<text class="rule" {beside} y="10">{escape(rule[1])}</text>')
    return f'<svg class="chart" viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(frame + marks)}</svg>'


def thin(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The finite points, averaged in consecutive groups where there are more than can be told apart."""
    finite = np.array([point for point in points if math.isfinite(point[1])])
    groups = np.array_split(finite, min(len(finite), MAX_POINTS)) if len(finite) else []
    return [(float(group[:, 0].mean()), float(group[:, 1].mean())) for group in groups]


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
    marks = []
    for line, points in drawn:
        path = "L".join(f"{x(at)} {y(value)}" for at, value in points)
        dots = "".join(
            f'<circle cx="{x(at)}" cy="{y(value)}" r="3">'
            f"<title>{escape(line.label)} {y.label(value, 4)} at {escape(x_label)} {x.label(at, 4)}</title></circle>"
            for at, value in points
        )
        density = "sparse" if len(points) <= 16 else "dense"
        marks.append(f'<g class="{line.style} {density}"><path class="line" d="M{path}"/>{dots}</g>')
    return _svg(x, y, x_label, marks, rule)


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
                f'height="{BOTTOM - top:.1f}"><title>{x.label(low)} to {x.label(high)}: {count:,}</title></rect>'
            )
    return _svg(x, y, x_label, marks, rule)
