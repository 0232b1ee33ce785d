"""Checks of the built-in hooks' arguments, which come from a config as they were typed."""

import re
from typing import Any

from raytrain.errors import InputError


def whole_number(value: Any, where: str, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise InputError(f"hooks: {where} should be a whole number, {least} or more, not {value!r}")
    return value


def number(value: Any, where: str, below: float = float("inf")) -> float:
    if type(value) not in (int, float) or not 0 <= value < below:
        limit = "" if below == float("inf") else f" and below {below:g}"
        raise InputError(f"hooks: {where} should be a number, 0 or more{limit}, not {value!r}")
    return float(value)


def flag(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"hooks: {where} should be true or false, not {value!r}")
    return value


def log_name(value: Any, where: str) -> str:
    """A place in the run's logs/. A log is cut back on a resume, so it may not point at anyone else's file."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w .-]*", value):
        raise InputError(f"hooks: {where} should be a plain name, which goes in the run's logs/, not {value!r}")
    return f"logs/{value}"
