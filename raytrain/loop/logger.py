"""The base of hooks that log."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raytrain.errors import InputError
from raytrain.loop.hook import Hook, Priority

if TYPE_CHECKING:
    from raytrain.loop.run import Run


class LoggerHook(Hook):
    """Override `log`, `log_epoch` or both. Values are weighted means over the window and over all workers.

    A window is `interval` steps, counted from each epoch's start with `by_epoch` and from the run's without.
    `ignore_last` leaves out the partial window at an epoch's end or at a stop. `reset_flag` clears `run.window` once
    every logger has seen it. By default `interval` is 50, and only `reset_flag` is off.

    >>> class Printer(LoggerHook):
    ...     def log(self, run, values):
    ...         print(run.step, values["train.loss"])
    """

    priority: int = Priority.VERY_LOW
    main_only = True
    interval = 50
    by_epoch = True
    ignore_last = True
    reset_flag = False

    def __init__(
        self,
        interval: int | None = None,
        by_epoch: bool | None = None,
        ignore_last: bool | None = None,
        reset_flag: bool | None = None,
    ) -> None:
        """An argument that is left out keeps the class's value."""
        if interval is not None:
            if type(interval) is not int or interval < 1:
                raise InputError(f"{type(self).__name__}: interval must be a positive whole number, not {interval!r}")
            self.interval = interval
        for name, flag in {"by_epoch": by_epoch, "ignore_last": ignore_last, "reset_flag": reset_flag}.items():
            if flag not in (None, True, False):
                raise InputError(f"{type(self).__name__}: {name} must be true or false, not {flag!r}")
            if flag is not None:
                setattr(self, name, flag)

    def log(self, run: Run, values: dict[str, float]) -> None:
        """A window of training steps has ended."""

    def log_epoch(self, run: Run, values: dict[str, float]) -> None:
        """An epoch has ended; `values` are `run.metrics`."""

    def is_due(self, run: Run) -> bool:
        """Asked on every worker after every step. The answers must agree, because a window is summed over them."""
        cursor = run.cursor
        if (cursor.position if self.by_epoch else cursor.step) % self.interval == 0:
            return True
        return not self.ignore_last and cursor.position == run.epoch_steps
