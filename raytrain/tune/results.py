"""What a sweep knows of its trials: the content of its result.json. Pure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from raytrain.config import Criterion
from raytrain.nbest.ranking import History, rank, score
from raytrain.store.names import average_file, search_file

Status = Literal["waiting", "running", "finished", "stopped", "failed"]


@dataclass(frozen=True)
class TrialResult:
    """One trial of a sweep, as in result.json's `trials`. It can be read by attribute or by key."""

    trial: str
    """The name of its run folder."""
    params: dict[str, Any]
    """Its values of the space's keys; under PBT, those that it had last."""
    status: Status = "waiting"
    """`waiting`, `running`, `finished`, `stopped` (by the scheduler) or `failed`."""
    epochs: int = 0
    """How many epochs it has trained."""
    score: float | None = None
    """What `weights` scored on the validation set; with `unscored`, what the best epoch scored."""
    weights: str | None = None
    """What its search found under `sweep.by`, or else its largest average, relative to the sweep's folder."""
    averaged: list[int] = field(default_factory=list)
    """The epochs in `weights`."""
    best_epoch: int | None = None
    """Its best single epoch under `sweep.by`."""
    best_epoch_score: float | None = None
    """That epoch's score."""
    error: str | None = None
    """Why it failed."""
    copies: list[dict[str, Any]] = field(default_factory=list)
    """PBT: after each `epoch`, the line of descent went from `trial` to the next, which trained with `params`."""
    unscored: bool = False
    """Its average has no score under `sweep.by`, which is one of training or one that a hook adds."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> Self:
        return cls(**{each.name: entry[each.name] for each in fields(cls) if each.name in entry})

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "stopped", "failed")

    def with_history(self, history: History, by: Criterion) -> Self:
        best = next(iter(rank(history, by)), None)
        best_score = next((score(line, by) for line in history if line["epoch"] == best), None)
        return replace(self, epochs=len(history), best_epoch=best, best_epoch_score=best_score)

    def with_averages(self, averages: Mapping[str, Any], by: Criterion) -> Self:
        """An average has no score from training or from a hook, so under those the best epoch's stands for it."""
        own = [average for average in averages.values() if average["criterion"] == str(by)]
        searched = averages.get(search_file(by).removesuffix(".pth"))
        if not own:
            return self
        largest = searched or max(own, key=lambda average: len(average["epochs"]))
        unscored = by.phase.training or by.stat not in largest["scores"]
        value = self.best_epoch_score if unscored else largest["scores"][by.stat]
        finite = value if value is not None and math.isfinite(value) else None
        weights, epochs = f"{self.trial}/{search_file(by) if searched else average_file(by)}", list(largest["epochs"])
        return replace(self, score=finite, weights=weights, averaged=epochs, unscored=unscored)


def ranked(trials: Iterable[TrialResult], by: Criterion) -> list[TrialResult]:
    """Those with a scored model, best first, then the others by their best epoch. A tie goes to the earlier."""
    sign = 1 if by.mode == "min" else -1

    def order(trial: TrialResult) -> tuple[float, ...]:
        return tuple(math.inf if each is None else sign * each for each in (trial.score, trial.best_epoch_score))

    return sorted(trials, key=order)


def winner(trials: Iterable[TrialResult], by: Criterion) -> TrialResult | None:
    return next((trial for trial in ranked(trials, by) if trial.score is not None), None)


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns: every trial, and the winner."""

    output: str
    """The sweep's folder."""
    by: Criterion
    """The criterion that compared the trials."""
    trials: Sequence[TrialResult]
    """Every trial, failed ones included."""
    best: TrialResult
    """The winner."""
    weights: str
    """The path of the sweep's copy of the winner's average."""
    config: str
    """The path of the winner's config."""
    soup: Mapping[str, Any] | None = None
    """With `sweep.soup`: its `trials`, `score` and `weights`."""

    def summary(self) -> str:
        """The leaderboard."""
        from raytrain.tune.display import leaderboard

        return leaderboard(self)
