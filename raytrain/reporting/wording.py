"""Numbers, times and users' values as the page writes them."""

import json
import math
import re
from datetime import UTC, datetime
from typing import Any

from raytrain.display import printable

_CREDENTIALS = re.compile(r"(?<=://)[^\s/@:]+:[^\s@]+@")


def finite(value: Any) -> float | None:
    """`value` if it is a number that can be drawn."""
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def number(value: Any) -> str:
    """A score. The run folder has null for one that was not finite."""
    if type(value) is int:
        return f"{value:,}"
    return f"{value:.5g}" if isinstance(value, float) and not math.isnan(value) else "NaN"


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


def shareable(text: str) -> str:
    """A page gets passed around, so the keys in a URI such as `s3://key:secret@bucket` stay out of it."""
    return printable(_CREDENTIALS.sub("***@", text))
