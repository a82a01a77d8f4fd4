"""Small SVG charts, whose size does not grow with a run's length."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

import numpy as np

from xfeat_ros.utils.arrays import Array

WIDTH = 640
LEFT_MARGIN = 52
RIGHT_MARGIN = 14
TOP_MARGIN = 10
BOTTOM_MARGIN = 36
BIN_COUNT = 400
MAX_PATH_POINTS = 2000
COLOURS = ("#1f6fc4", "#e0801a", "#2a9a5b", "#b0439a", "#555b66")
TRUTH_COLOUR = "#9aa1ac"
BOUND_COLOUR = "#c4dcf3"
LOSS_COLOUR = "#fbe0e0"
MAX_MARKER_COUNT = 100
# Marker name -> (colour, SVG path relative to the marked point).
MARKERS = {
    "start": ("#2a9a5b", "m-6 0a6 6 0 1 0 12 0a6 6 0 1 0-12 0"),
    "loss": ("#cf3434", "m-5-5l10 10m0-10l-10 10"),
    "loop": ("#b0439a", "m-3-3h6v6h-6z"),
    "new segment": ("#e0801a", "m0-7l7 7l-7 7l-7-7z"),
}


class _Axes:
    """A chart's grid and SVG elements. The drawing methods take data coordinates."""

    def __init__(self, height: int, x_range: tuple[float, float], y_range: tuple[float, float], x_label: str) -> None:
        self._height = height
        self._x_range = x_range
        self._y_range = y_range
        self._elements = [f'<text x="{WIDTH / 2}" y="{height - 3}" text-anchor="middle">{escape(x_label)}</text>']
        bottom = height - BOTTOM_MARGIN
        for tick in _compute_ticks(*x_range):
            x = self.to_svg_x(tick)
            self._elements.append(f'<path class="grid" d="M{x:.1f} {TOP_MARGIN}V{bottom}"/>')
            self._elements.append(f'<text x="{x:.1f}" y="{bottom + 15}" text-anchor="middle">{tick:g}</text>')
        for tick in _compute_ticks(*y_range):
            y = self.to_svg_y(tick)
            self._elements.append(f'<path class="grid" d="M{LEFT_MARGIN} {y:.1f}H{WIDTH - RIGHT_MARGIN}"/>')
            self._elements.append(f'<text x="{LEFT_MARGIN - 6}" y="{y + 4:.1f}" text-anchor="end">{tick:g}</text>')

    def to_svg_x(self, value: float) -> float:
        low, high = self._x_range
        return LEFT_MARGIN + (value - low) / (high - low) * (WIDTH - LEFT_MARGIN - RIGHT_MARGIN)

    def to_svg_y(self, value: float) -> float:
        low, high = self._y_range
        return TOP_MARGIN + (high - value) / (high - low) * (self._height - TOP_MARGIN - BOTTOM_MARGIN)

    def draw_line(self, points: Array, colour: str, width: float = 1.4) -> None:
        """Draw a polyline through `points` (N, 2), with a gap at each NaN. An isolated point is drawn as a dot."""
        commands = []
        is_new_subpath = True
        for x, y in points:
            if math.isfinite(x + y):
                position = f"{self.to_svg_x(x):.1f} {self.to_svg_y(y):.1f}"
                commands.append(f"M{position}h0" if is_new_subpath else f"L{position}")
            is_new_subpath = not math.isfinite(x + y)
        self._elements.append(f'<path class="line" stroke="{colour}" stroke-width="{width}" d="{"".join(commands)}"/>')

    def draw_markers(self, points: Array, marker_name: str) -> None:
        """Draw `MARKERS[marker_name]` at the finite `points` (N, 2), subsampled to at most `MAX_MARKER_COUNT`."""
        colour, shape = MARKERS[marker_name]
        points = points[np.isfinite(points).all(axis=1)]
        commands = "".join(
            f"M{self.to_svg_x(x):.1f} {self.to_svg_y(y):.1f}{shape}"
            for x, y in points[:: 1 + len(points) // MAX_MARKER_COUNT]
        )
        self._elements.append(f'<path class="mark" stroke="{colour}" d="{commands}"/>')

    def draw_area(self, starts: Array, heights: Array, colour: str) -> None:
        """Fill a step function from the lower edge, with height `heights[i]` from `starts[i]` to the next start."""
        xs = [self.to_svg_x(start) for start in (*starts, self._x_range[1])]
        ys = [self.to_svg_y(self._y_range[0] + height) for height in np.nan_to_num(heights)]
        baseline = self.to_svg_y(self._y_range[0])
        commands = "".join(f"V{max(TOP_MARGIN, y):.1f}H{x:.1f}" for y, x in zip(ys, xs[1:], strict=True))
        self._elements.append(f'<path fill="{colour}" d="M{xs[0]:.1f} {baseline:.1f}{commands}V{baseline:.1f}z"/>')

    def draw_band(self, start: float, stop: float, colour: str) -> None:
        """Fill the chart's full height between the x values `start` and `stop`."""
        left = self.to_svg_x(start)
        width = max(1.0, self.to_svg_x(stop) - self.to_svg_x(start))
        bottom = self._height - BOTTOM_MARGIN
        self._elements.append(f'<path fill="{colour}" d="M{left:.1f} {TOP_MARGIN}h{width:.1f}V{bottom}H{left:.1f}z"/>')

    def render_figure(self, title: str, legend: Mapping[str, str]) -> str:
        """Return the chart as an HTML figure. `legend` maps labels to colours."""
        legend_html = "".join(
            f"<span>{_draw_swatch(name, colour)}{escape(name)}</span>" for name, colour in legend.items()
        )
        svg = f'<svg role="img" viewBox="0 0 {WIDTH} {self._height}">{"".join(self._elements)}</svg>'
        return f"<figure><figcaption><b>{escape(title)}</b>{legend_html}</figcaption>{svg}</figure>"


def draw_series_chart(
    title: str,
    series: Mapping[str, Array],
    bounds: Array | None = None,
    is_lost: Array | None = None,
    stamps_ns: Array | None = None,
) -> str:
    """Return an HTML figure of `series` (N,) by frame index, or by time if `stamps_ns` is set; "" if all are NaN.

    A long series is reduced to each bin's minimum and maximum. `bounds` (N,) and the frames where `is_lost` (N,) is
    True are shaded.
    """
    series = {name: values.astype(float) for name, values in series.items() if np.isfinite(values).any()}
    if not series:
        return ""
    frame_count = len(next(iter(series.values())))
    top = max(float(np.nanmax(values)) for values in series.values())
    if bounds is not None and np.isfinite(bounds).any():
        top = max(top, float(np.nanpercentile(bounds, 90)))
    bottom = min(0.0, *(float(np.nanmin(values)) for values in series.values()))
    top = max(0.0, top)
    # A stamp that jumps back adds no time.
    xs = np.arange(frame_count) if stamps_ns is None else np.r_[0, np.cumsum(np.maximum(np.diff(stamps_ns), 0))] / 1e9
    y_range = (1.05 * bottom, 1.05 * top) if top > bottom else (0, 1)
    axes = _Axes(220, (0, xs[-1] or 1), y_range, "frame" if stamps_ns is None else "time (s)")
    colours = dict(zip(series, cycle(COLOURS)))
    starts = _compute_bin_starts(frame_count)
    legend = colours.copy()
    for name, colour, heights in (
        ("95% bound", BOUND_COLOUR, bounds),
        ("no pose", LOSS_COLOUR, None if is_lost is None else 2 * (top - bottom) * is_lost),
    ):
        if heights is not None and np.nan_to_num(heights).any():
            edges = (xs[starts] + xs[np.maximum(starts - 1, 0)]) / 2
            axes.draw_area(edges, np.fmax.reduceat(heights, starts), legend.setdefault(name, colour))
    for name, values in series.items():
        extremes = np.c_[np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)]
        axes.draw_line(np.c_[np.repeat(xs[starts], 2), extremes.ravel()], colours[name])
    return axes.render_figure(title, legend if len(legend) > 1 else {})


def draw_state_chart(states: Array, names: Sequence[str], colours: Sequence[str], severity_order: Sequence[int]) -> str:
    """Return an HTML figure of `states` (N,) as coloured bands. A bin shows its last state in `severity_order`."""
    axes = _Axes(90, (0, len(states)), (0.1, 0.1), "frame")
    starts = _compute_bin_starts(len(states))
    bin_states = np.take(severity_order, np.maximum.reduceat(np.argsort(severity_order)[states], starts))
    changes = np.flatnonzero(np.diff(bin_states, prepend=-1))
    for state, start, stop in zip(
        bin_states[changes], starts[changes], [*starts[changes[1:]], len(states)], strict=True
    ):
        axes.draw_band(start, stop, colours[state])
    return axes.render_figure("State", {names[state]: colours[state] for state in np.unique(states)})


def draw_path_chart(
    title: str,
    unit: str,
    estimates: Mapping[str, Array],
    truth: Array | None,
    markers: Mapping[str, Array],
    truth_name: str = "ground truth",
) -> str:
    """Return an HTML figure with the top view of positions (N, 3) with z up, at equal scale in x and y."""
    all_positions = np.vstack([*estimates.values(), *([] if truth is None else [truth])])
    low = np.nanmin(all_positions, axis=0)
    high = np.nanmax(all_positions, axis=0)
    height = 400
    centre = (low + high) / 2
    plot_size = np.array([WIDTH - LEFT_MARGIN - RIGHT_MARGIN, height - TOP_MARGIN - BOTTOM_MARGIN])
    half_extent = 0.55 * plot_size * (max((high - low)[:2] / plot_size) or 1e-3)
    x_range = (centre[0] - half_extent[0], centre[0] + half_extent[0])
    y_range = (centre[1] - half_extent[1], centre[1] + half_extent[1])
    axes = _Axes(height, x_range, y_range, f"seen from above ({unit})")
    lines = [] if truth is None else [(truth_name, truth, TRUTH_COLOUR, 4.0)]
    lines += [(name, positions, colour, 1.4) for (name, positions), colour in zip(estimates.items(), cycle(COLOURS))]
    for _, points, colour, width in lines:
        axes.draw_line(
            np.vstack([points[:: math.ceil(len(points) / MAX_PATH_POINTS)], points[-1]])[:, :2], colour, width
        )
    legend = {name: colour for name, _, colour, _ in lines}
    for name, points in markers.items():
        if len(points):
            axes.draw_markers(points[:, :2], name)
            legend[name] = MARKERS[name][0]
    return axes.render_figure(title, legend)


def _draw_swatch(name: str, colour: str) -> str:
    if name in MARKERS:
        return f'<svg viewBox="-9 -9 18 18"><path class="mark" stroke="{colour}" d="M0 0{MARKERS[name][1]}"/></svg>'
    return f'<i style="background:{colour}"></i>'


def _compute_bin_starts(count: int) -> Array:
    """Return the first index of each of at most `BIN_COUNT` equal bins over `count` items."""
    return np.unique(np.arange(BIN_COUNT) * count // BIN_COUNT)


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return ticks from `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    if high <= low:
        return []
    power = 10 ** math.floor(math.log10((high - low) / 7))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= (high - low) / 7)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
