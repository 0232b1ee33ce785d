"""The `sweep` section."""

from typing import Any

from raytrain.config.criterion import CriterionText
from raytrain.config.section import Positive, Section


class SweepConfig(Section):
    by: CriterionText | None = None
    """The criterion that compares trials. Default: the first of `checkpoint.best`."""
    scheduler: Any = None
    samples: Positive = 1
    space: dict[str, Any] = {}
