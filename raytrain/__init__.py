"""raytrain: a trainer for long sequences on Ray.

Names are imported on first use, so that the command line starts without loading torch.
"""

from typing import TYPE_CHECKING

from raytrain.lazy import lazy_exports

__version__ = "0.1.0"

if TYPE_CHECKING:
    from raytrain.averaging import average
    from raytrain.config import Config
    from raytrain.errors import InputError, Interrupted, RunError
    from raytrain.evaluation import evaluate
    from raytrain.exporting import export
    from raytrain.loop.hook import Hook, Priority
    from raytrain.loop.run import Run
    from raytrain.reporting import report
    from raytrain.results import Result
    from raytrain.task import Task
    from raytrain.trainer import Trainer, build_trainer
    from raytrain.tune import sweep

__all__ = [
    "Config",
    "Hook",
    "InputError",
    "Interrupted",
    "Priority",
    "Result",
    "Run",
    "RunError",
    "Task",
    "Trainer",
    "average",
    "build_trainer",
    "evaluate",
    "export",
    "report",
    "sweep",
]

_HOMES = {
    "Config": "config",
    "Hook": "loop.hook",
    "InputError": "errors",
    "Interrupted": "errors",
    "Priority": "loop.hook",
    "Result": "results",
    "Run": "loop.run",
    "RunError": "errors",
    "Task": "task",
    "Trainer": "trainer",
    "average": "averaging",
    "build_trainer": "trainer",
    "evaluate": "evaluation",
    "export": "exporting",
    "report": "reporting",
    "sweep": "tune",
}
__getattr__, __dir__ = lazy_exports(__name__, _HOMES)
