"""Sweeps on Ray Tune.

Names are imported on first use, so that a wrong sweep is refused before Ray or torch has loaded.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain.tune.actor import trainable
    from raytrain.tune.callback import NBestCallback
    from raytrain.tune.driver import sweep
    from raytrain.tune.ledger import SweepResult, TrialResult

__all__ = ["NBestCallback", "SweepResult", "TrialResult", "sweep", "trainable"]

_HOMES = {
    "NBestCallback": "callback",
    "SweepResult": "ledger",
    "TrialResult": "ledger",
    "sweep": "driver",
    "trainable": "actor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrain.tune' has no attribute {name!r}")
    return getattr(import_module(f"raytrain.tune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
