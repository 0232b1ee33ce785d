"""Hooks observe the loop, log, and ask it to save or stop."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain.loop.run import Run


class Leave(Exception):
    """Raised on every worker after a save, by the loop or from `after_checkpoint`: the loop ends as interrupted."""


class Priority(IntEnum):
    """Hooks run from the lowest number to the highest, and in the order given where numbers tie."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


class Hook:
    """Override the stages that you need. Each gets the `Run`, on every worker unless `main_only` is set.

    >>> class StopWhenGood(Hook):
    ...     def after_val_epoch(self, run):
    ...         if run.metrics["valid.acc"] > 0.99:
    ...             run.stop()
    """

    priority: int = Priority.NORMAL
    """The hook's place in the order: a `Priority`, or any number from 0 to 100."""
    main_only: bool = False
    """Run on the main worker alone."""
    name: str | None = None
    """What the hook's state is saved under. Default: the name of its class."""
    replicated: bool = False
    """The state is the same on all workers, so only the main worker's is saved."""
    loads_shards: bool = False
    """For built-in hooks: `load_state_dict` gets what were DTensors unread, and reads its slices with `shard_like`."""
    variant: str | None = None
    """Names a second set of weights, which `swapped` puts in the model. It is validated and saved each epoch too."""
    saves_as: str | None = None
    """For built-in hooks: each saved epoch also gets a file `{N}epoch.<this>.pth`, with what `epoch_weights` gives."""

    def state_dict(self) -> dict[str, Any]:
        """What a resume restores: tensors, numbers, text and None, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. A resume calls this before `before_run`, and again after it."""

    def swapped(self, run: Run) -> AbstractContextManager[None]:
        """For a hook with a `variant`: the model holds those weights inside this context."""
        raise NotImplementedError

    def epoch_weights(self, run: Run, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a hook with `saves_as`: the content of its file, given the model's state dict."""
        raise NotImplementedError

    def before_run(self, run: Run) -> None:
        """Each time the loop starts, resumes included."""

    def after_run(self, run: Run) -> None:
        """When the loop has ended without an error and its files are written; also if `run.interrupted`."""

    def before_train_epoch(self, run: Run) -> None:
        """Before an epoch's first step, and again when a resume enters that epoch."""

    def after_train_epoch(self, run: Run) -> None:
        """After an epoch's last step. `run.metrics` holds `train.*`."""

    def before_train_iter(self, run: Run) -> None:
        """Before one optimizer step."""

    def after_train_iter(self, run: Run) -> None:
        """After one optimizer step, which `run.step` already counts."""

    def after_skipped_iter(self, run: Run) -> None:
        """In place of those two stages, for a step of `train.skip_steps`. It has no batch and changes no weight."""

    def before_val_epoch(self, run: Run) -> None:
        """Before validation, and again when a resume enters it."""

    def after_val_epoch(self, run: Run) -> None:
        """After validation. `run.metrics` holds `valid.*` too."""

    def before_val_iter(self, run: Run) -> None:
        """Before one validation batch."""

    def after_val_iter(self, run: Run) -> None:
        """After one validation batch, whose result is in `run.outputs`."""

    def after_epoch(self, run: Run) -> None:
        """After training and any validation; `run.history` ends with this epoch."""

    def before_checkpoint(self, run: Run) -> None:
        """Before the state is copied: the moment to flush what must not fall behind the checkpoint."""

    def after_checkpoint(self, run: Run) -> None:
        """After the state is copied. It is written in the background; `run.writer.wait()` waits for that."""

    def on_exception(self, run: Run) -> None:
        """On the worker that raised `run.exception`, which is raised again afterwards."""
