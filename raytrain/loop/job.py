"""All that a worker is handed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raytrain.config import Config
    from raytrain.data.split import Data
    from raytrain.loop.hook import Hook
    from raytrain.task import Task


@dataclass(frozen=True)
class Job:
    config: Config
    task: Task
    hooks: Sequence[Hook]
    data: Data
