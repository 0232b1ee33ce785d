"""JSON as the run folder holds it: strict, so that any language reads it."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any


def to_json(value: Any, indent: int | None = None) -> bytes:
    """One document and a newline. NaN and the infinities, which JSON lacks, become null."""
    return (json.dumps(_plain(value), indent=indent, allow_nan=False) + "\n").encode()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):  # an array, a tensor or one of their numbers
        return _plain(value.tolist())
    return os.fspath(value) if isinstance(value, os.PathLike) else value
