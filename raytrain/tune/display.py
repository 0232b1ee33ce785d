"""What a person sees of a sweep: a live table of its trials, and the closing leaderboard."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TextIO

from raytrain.config import Criterion
from raytrain.display import Display, Event, Line, Show
from raytrain.errors import escaped
from raytrain.files import Location
from raytrain.nbest.ranking import is_better
from raytrain.tune.results import SweepResult, TrialResult, ranked

if TYPE_CHECKING:
    import rich.live

PLAIN_TABLE_SECONDS = 120.0
PLAIN_ROWS = 20
LONGEST_VALUE = 40


def table(trials: Sequence[TrialResult], by: Criterion) -> list[str]:
    keys = list(dict.fromkeys(key for trial in trials for key in trial.params))
    rows = [["trial", "status", "epochs", f"{by.name} of average", "of best epoch", *keys]]
    for trial in trials:
        best = "" if trial.best_epoch is None else f"{number(trial.best_epoch_score)} ({trial.best_epoch})"
        params = [_value(trial.params[key]) if key in trial.params else "" for key in keys]
        average = "not scored" if trial.unscored else number(trial.score)
        rows.append([trial.trial, trial.status, str(trial.epochs), average, best, *params])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def leaderboard(result: SweepResult) -> str:
    by, best, root = result.by, result.best, Location.of(result.output)
    assert best.score is not None
    lines = table(ranked(result.trials, by), by)
    lines += [f"{trial.trial} failed: {gist(trial.error)}" for trial in result.trials if trial.error]
    epochs = f"epoch{'s' * (len(best.averaged) > 1)} {', '.join(map(str, best.averaged))}"
    lines.append(f"best: {best.trial}, {by.name} {number(best.score)} from {epochs}  {describe(best.params)}".rstrip())
    if any(trial.unscored for trial in result.trials):
        lines.append(f"an average cannot be scored on {by.name}, so each trial's best epoch stands for it")
    if single := [trial for trial in result.trials if is_better(trial.best_epoch_score, best.score, by)]:
        rival = (min if by.mode == "min" else max)(single, key=lambda trial: trial.best_epoch_score or 0.0)
        lines.append(f"epoch {rival.best_epoch} of {rival.trial} alone scores better: {number(rival.best_epoch_score)}")
    if soup := result.soup:
        score = number(soup["score"]) or "not scored"
        lines.append(f"soup of {', '.join(soup['trials'])}: {by.name} {score}, {root / soup['weights']}")
    return "\n".join(map(escaped, [*lines, f"config: {result.config}", f"weights: {result.weights}"]))


def describe(params: dict[str, Any]) -> str:
    return "  ".join(f"{key}={_value(value)}" for key, value in params.items())


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def gist(error: str | None) -> str:
    """The last line of a traceback; the first of any other message."""
    lines = (error or "").strip().split("\n")
    return lines[-1] if "Traceback (most recent call last)" in (error or "") else lines[0]


def _value(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        text = value
    else:
        text = f"{value:.4g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= LONGEST_VALUE else f"...{text[3 - LONGEST_VALUE :]}"


class SweepDisplay:
    """A `Show` with a table. A terminal has it redrawn in place. A log has it now and then, and a line an epoch."""

    def __init__(self, by: Criterion, show: Show | None = None, stream: TextIO | None = None) -> None:
        self._by, self._stream = by, stream or sys.stderr
        self._display = Display(self._stream)
        self._show = show or self._display
        self._in_place = show is None and self._stream.isatty()
        self._live: rich.live.Live | None = None
        self._printed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end_table()
        self._display.__exit__()

    def __call__(self, event: Event) -> None:
        if self._live is None:
            self._show(event)
        elif isinstance(event, Line):
            self._live.console.out(escaped(f"{'warning: ' * event.warning}{event.text}"), highlight=False)

    def detail(self, text: str) -> None:
        """A line for where the table is not always in sight."""
        if not self._in_place:
            self(Line(text))

    def update(self, trials: Sequence[TrialResult]) -> None:
        if self._in_place:
            self._draw(trials)
        elif time.monotonic() - self._printed >= PLAIN_TABLE_SECONDS:
            self._printed = time.monotonic()
            for line in self._lines(trials, PLAIN_ROWS):
                self(Line(line))

    def end_table(self) -> None:
        if self._live is not None:
            self._live.stop()
        self._live = None

    def _draw(self, trials: Sequence[TrialResult]) -> None:
        from rich import console, live, text

        if self._live is None:
            self._live = live.Live(
                console=console.Console(file=self._stream),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),  # the task's prints, as it is scored, would tear the table
            )
            self._live.start()
        lines = "\n".join(map(escaped, self._lines(trials, max(1, self._live.console.height - 4))))
        self._live.update(text.Text(lines, no_wrap=True, overflow="ellipsis"), refresh=True)

    def _lines(self, trials: Sequence[TrialResult], rows: int) -> list[str]:
        """The running trials, then the best of the others."""
        shown = sorted(ranked(trials, self._by), key=lambda trial: trial.status != "running")[:rows]
        counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in trials).items())
        return [*table(shown, self._by), counts]
