"""history.jsonl, and the events that the report reads."""

from functools import partial
from typing import Any

from raytrain.loop.hook import Hook, Priority
from raytrain.loop.run import Run


class History(Hook):
    """Writes `history.jsonl`, and the events that the report reads.

    An epoch's line is written after its weights, so that whoever reads the line finds them.
    """

    priority: int = Priority.VERY_LOW
    main_only = True
    _written: list[dict[str, Any]] | None = None  # the last line
    _save_seconds = 0.0

    def before_run(self, run: Run) -> None:
        self._written = None  # a resume drops any lines from after its checkpoint
        self._save_seconds = run.meter.total("time.save")
        self._write(run)
        _add_event(run, "start", step=run.step, workers=run.world_size, resumed=run.resumed)

    def before_train_epoch(self, run: Run) -> None:
        self._write(run)

    def before_checkpoint(self, run: Run) -> None:
        self._write(run)

    def after_epoch(self, run: Run) -> None:
        totals = run.meter.since("epoch")
        saving, self._save_seconds = run.meter.total("time.save") - self._save_seconds, run.meter.total("time.save")
        valid = totals.total("time.valid")
        _add_event(
            run,
            "epoch",
            epoch=run.epoch,
            step=run.step,
            lr=run.metrics.get("lr"),
            rows=round(totals.total("rows")),
            seconds=totals.total("time.step") + valid + saving,
            data_seconds=totals.total("time.data"),
            valid_seconds=valid,
            valid_data_seconds=totals.total("time.valid_data"),
            save_seconds=saving,
            **{name: total for name in ("audio_seconds", "peak_seconds") if (total := totals.total(name))},
        )

    def after_run(self, run: Run) -> None:
        if run.interrupted:
            _add_event(run, "interrupted", step=run.step)

    def _write(self, run: Run) -> None:
        if run.history[-1:] != self._written:
            lines = [*run.history[:-1], *map(dict, run.history[-1:])]  # the loop may yet mark the last as saved
            self._written = lines[-1:]
            run.writer.submit(run.folder.write_history, lines)


def _add_event(run: Run, kind: str, **values: Any) -> None:
    run.writer.submit(partial(run.folder.add_event, kind, **values))
