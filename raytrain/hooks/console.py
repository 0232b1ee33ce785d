"""What the console shows of a run."""

import time
from collections.abc import Mapping
from typing import Any

from raytrain.display import Line, Progress
from raytrain.errors import InputError
from raytrain.loop.logger import LoggerHook
from raytrain.loop.run import Run

PROGRESS_SECONDS = 0.2
_DETAILS = {
    "grad_norm": "grad norm {:.3g}",
    "time.data": "data wait {:.2g} s",
    "time.step": "step {:.2g} s",
    "rows_per_second": "{:,.0f} rows/s",
    "audio_hours_per_second": "{:.3g} audio h/s",
    "mfu": "MFU {:.1%}",
    "peak_memory_gb": "peak memory {:.2f} GB",
}


class Console(LoggerHook):
    """Shows progress and scores on stderr.

    Verbosity 0 shows nothing; 1, progress and a line an epoch; 2, also a line a window; 3, those lines with the
    gradient norm, times, throughput and peak memory.
    """

    def __init__(self, verbosity: int = 1, **window: Any) -> None:
        super().__init__(**window)
        if verbosity not in (0, 1, 2, 3):
            raise InputError(f"console: verbosity is 0, 1, 2 or 3, not {verbosity!r}")
        self.verbosity = verbosity
        self._note = ""
        self._shown_at = self._epoch_began = 0.0

    def before_train_epoch(self, run: Run) -> None:
        self._epoch_began = time.monotonic()

    def after_train_iter(self, run: Run) -> None:
        if self._progress_is_due(run):
            run.show(Progress(_epoch(run), run.epoch_step, run.epoch_steps, self._note))

    def after_skipped_iter(self, run: Run) -> None:
        Console.after_train_iter(self, run)  # a subclass's may look at the batch

    def after_val_iter(self, run: Run) -> None:
        if self._progress_is_due(run):
            named = f" {run.phase.set}" if run.phase and run.phase.set else ""
            run.show(Progress(f"{_epoch(run)} {run.cursor.phase}{named}", run.epoch_step, run.epoch_steps))

    def log(self, run: Run, values: dict[str, float]) -> None:
        self._note = f"loss {values['train.loss']:.4g}" if "train.loss" in values else ""
        if self.verbosity >= 2:
            run.show(Line(f"{_epoch(run)} [{run.epoch_step}/{run.epoch_steps}]  {self._describe(values)}"))

    def log_epoch(self, run: Run, values: dict[str, float]) -> None:
        if self.verbosity:
            seconds = time.monotonic() - self._epoch_began
            run.show(Line(f"{_epoch(run)}  step {run.step}  {self._describe(values)}  {seconds:.1f} s"))

    def _progress_is_due(self, run: Run) -> bool:
        now = time.monotonic()
        if self.verbosity and (now - self._shown_at >= PROGRESS_SECONDS or run.epoch_step == run.epoch_steps):
            self._shown_at = now
            return True
        return False

    def _describe(self, values: Mapping[str, float]) -> str:
        parts = [f"{name} {value:.4g}" for name, value in values.items() if name.startswith(("train.", "valid", "lr"))]
        if values.get("skipped"):
            parts.append(f"skipped {values['skipped']:.0f} non-finite steps")
        if self.verbosity >= 3:
            parts += [form.format(values[name]) for name, form in _DETAILS.items() if name in values]
        return "  ".join(parts)


def _epoch(run: Run) -> str:
    last = run.config.train.last_epoch
    return f"epoch {run.epoch}/{last}" if last else f"epoch {run.epoch}"
