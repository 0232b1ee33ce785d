"""Charts as inline SVG. Titles and legends are left to the page, so that matplotlib lays out nothing but ticks."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from raytrain.reporting.formatting import masked

COLOURS = ("#2f7ed8", "#e8730c", "#1a9e77", "#b15bc9", "#d6455d", "#a68a0d")
FAINT = "#8b95a3"
_INK = "#010203"  # stands for the page's text colour, which follows the reader's light or dark theme
DENSE = 200  # points; beyond this, thick lines run together
_MAX_DOTS = 40
_MAX_CATEGORIES = 12
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "raytrain",  # the same run gives the same bytes
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.edgecolor": FAINT,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": FAINT,
    "grid.alpha": 0.25,
    "xtick.color": FAINT,
    "xtick.labelcolor": _INK,
    "ytick.labelcolor": _INK,
    "ytick.left": False,
}
_KINDS: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.6, "markersize": 3},
    "faint": {"linewidth": 0.8, "markersize": 2, "alpha": 0.5, "zorder": 1.9},
    "dashed": {"linewidth": 1.2, "linestyle": (0, (4, 3))},
    "dots": {"linestyle": "", "marker": "o", "markersize": 5, "alpha": 0.75, "markeredgewidth": 0},
    "rings": {"linestyle": "", "marker": "o", "markersize": 9, "markerfacecolor": "none", "markeredgewidth": 1.2},
}
_WHEN_DENSE: dict[str, dict[str, Any]] = {"line": {"linewidth": 0.8, "markersize": 2}, "rings": {"markersize": 5}}


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, float | None]]
    """None leaves a gap."""
    colour: str
    kind: Literal["line", "faint", "dashed", "dots", "rings"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x_label: str = "epoch"
    categories: Sequence[str] = ()
    """Names for the places 0, 1, ... on the horizontal axis."""
    log_x: bool = False
    wide: bool = False

    @property
    def is_empty(self) -> bool:
        return all(y is None for each in self.series for _, y in each.points)

    @property
    def log_y(self) -> bool:
        """Whether the scale is logarithmic, so that one score that blew up does not flatten all the others."""
        return spans_ratio([y for each in self.series for _, y in each.points if y is not None], 20)

    def svg(self) -> Markup:
        text = io.StringIO()
        with matplotlib.rc_context(), warnings.catch_warnings():
            # The reader's browser finds the glyphs that matplotlib's font lacks.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            matplotlib.rcdefaults()  # a user's matplotlibrc may ask for LaTeX
            matplotlib.rcParams.update(_STYLE)
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self._figure().savefig(text, format="svg", transparent=True, metadata=metadata)
        return self._inline(text.getvalue())

    def _figure(self) -> Figure:
        width, height = (13.6, 3.6) if self.wide else (4.4, 2.4)
        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((0.6 / width, 0.28 / height, 1 - 0.75 / width, 1 - 0.36 / height))
        dense = any(len(each.points) > DENSE for each in self.series)
        for at, each in enumerate(self.series):
            xs, ys = [x for x, _ in each.points], [math.nan if y is None else y for _, y in each.points]
            axes.plot(xs, ys, color=each.colour, gid=f"series-{at}", **_style(each, dense))
        places = {x for each in self.series for x, _ in each.points}
        for axis, log, set_scale in (
            (axes.xaxis, self.log_x, axes.set_xscale),
            (axes.yaxis, self.log_y, axes.set_yscale),
        ):
            if log:
                set_scale("log")
                low, high = axis.get_data_interval()
                subs = (1, 2, 5) if high <= 100 * low else (1, 3) if high <= 1000 * low else (1,)
                axis.set_major_locator(LogLocator(subs=subs, numticks=7))
            else:
                whole = axis is axes.xaxis and all(x == int(x) for x in places)
                most, fewest = 16 if self.wide and axis is axes.xaxis else 6, 1 if whole else 3
                axis.set_major_locator(MaxNLocator(most, steps=(1, 2, 5, 10), integer=whole, min_n_ticks=fewest))
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))
        if len(places) == 1 and not self.categories and self.x_label == "epoch":
            axes.set_xticks(list(places))
        if self.categories:
            shown = range(0, len(self.categories), math.ceil(len(self.categories) / _MAX_CATEGORIES))
            axes.set_xticks(shown, [_shortened(self.categories[at], 54 // len(shown)) for at in shown])
            axes.set_xlim(-0.5, len(self.categories) - 0.5)
        return figure

    def _inline(self, document: str) -> Markup:
        """The <svg> element, with each series' label as its tooltip and without ids, which would repeat on the page."""

        def group(match: re.Match[str]) -> str:
            label = match[1] and escape(masked(self.series[int(match[1])].label))
            return f'<g class="series"><title>{label}</title>' if label else "<g>"

        svg = document[document.index("<svg") :].replace(f"fill: {_INK}", "fill: currentColor")
        svg = re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg, count=2)
        return Markup(re.sub(r'<g id="(?:series-(\d+)|[^"]*)">', group, svg))


def _style(series: Series, dense: bool) -> dict[str, Any]:
    style = _KINDS[series.kind] | (_WHEN_DENSE.get(series.kind, {}) if dense else {})
    if "marker" in style or (series.kind == "line" and len(series.points) <= _MAX_DOTS):
        return {"marker": "o", **style}
    # A point with no neighbour has no line, and shows only as a dot.
    drawn = [False, *(y is not None for _, y in series.points), False]
    alone = [at for at in range(len(series.points)) if drawn[at : at + 3] == [False, True, False]]
    return style | ({"marker": "o", "markevery": alone} if alone else {})


def spans_ratio(values: Sequence[float], ratio: float) -> bool:
    """Whether the values are positive, and the largest is over `ratio` times the smallest."""
    return bool(values) and 0 < min(values) * ratio < max(values)


def _shortened(text: str, most: int) -> str:
    text = " ".join(masked(text).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"
