"""How the page writes numbers, times and users' values. All text is escaped, but for the charts' own markup."""

import json
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

import jinja2
from markupsafe import Markup

from raytrain import __version__
from raytrain.display import printable

_CREDENTIALS = re.compile(r"(?<=://)[^\s/@:]+:[^\s@]+@")


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raytrain.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else masked(str(value)),
    )
    environment.filters.update(number=number, setting=setting, duration=duration, moment=moment)
    return environment.get_template(f"{template}.html.j2").render(version=__version__, **values)


def finite(value: Any) -> float | None:
    """`value` if it is a number that can be drawn."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def number(value: Any) -> str:
    """A score. The run folder has null for one that was not finite."""
    if type(value) is int:
        return f"{value:,}"
    return f"{value:.5g}" if isinstance(value, float) and not math.isnan(value) else "NaN"


def epoch_list(epochs: Sequence[int]) -> str:
    """`3, 5-9, 12`, of sorted epochs."""
    runs = [[epoch for _, epoch in run] for _, run in groupby(enumerate(epochs), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def verdict(change: float | None, mode: str) -> str:
    """What a change means for a score that should be at its `min` or `max`."""
    if not change:
        return "" if change is None else "same"
    return "better" if (change < 0) == (mode == "min") else "worse"


def setting(value: Any) -> str:
    """A config value of any type."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def masked(text: str) -> str:
    """`text` without the keys in a URI such as `s3://key:secret@bucket`, because a page gets passed around."""
    return printable(_CREDENTIALS.sub("***@", text))
