"""What a finished run gives, and its closing summary."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from raytrain.config import Criterion
from raytrain.errors import escaped
from raytrain.nbest.ranking import judged_by
from raytrain.store.folder import RunFolder


@dataclass(frozen=True)
class ScoredAverage:
    """An entry of result.json's `averages`. It can be read by attribute or, like that entry, by key."""

    path: str
    criterion: str
    epochs: list[int]
    """Best first."""
    scores: dict[str, float]
    """On the validation set; none without one."""
    best_epoch: int
    best_scores: dict[str, float]
    steps: list[int] | None = None
    """The first and the last step, if it is the mean over all the steps of its epochs."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def unscored(self) -> str | None:
        """Why this has no score under its own criterion, where its epochs have one from validation."""
        criterion = Criterion.parse(self.criterion)
        if criterion.phase.training or criterion.stat in self.scores or criterion.stat not in self.best_scores:
            return None
        return (
            f"cannot be scored on {criterion.name}: a hook adds that score, and hooks do not run for averages. "
            "To have it here too, give it from the task's `step` or `score`"
        )

    def shortfall(self) -> str | None:
        """How this is worse than the best single epoch, if it is."""
        judge = judged_by(Criterion.parse(self.criterion))
        stat = judge.stat
        if len(self.epochs) == 1 or stat not in self.scores or stat not in self.best_scores:
            return None
        own, best = _number(self.scores[stat]), _number(self.best_scores[stat])
        if math.isnan(best) or (own <= best if judge.mode == "min" else own >= best):
            return None
        return f"is worse than the best single epoch, {self.best_epoch}: {stat} {own:.5g} against {best:.5g}"


@dataclass(frozen=True)
class Result:
    """What `Trainer.fit` returns: a finished run's history and averages."""

    output: str
    """The run folder."""
    history: list[dict[str, Any]]
    """One entry for each epoch, as in `history.jsonl`."""
    averages: dict[str, ScoredAverage]
    """The averages by names such as `valid.loss.ave_3best`, each with its `path`, `epochs` and `scores`."""
    weights: str
    """The path of what the search found for the first criterion, or else of its largest average."""

    @classmethod
    def read(cls, folder: RunFolder, recorded: Mapping[str, Any]) -> Self:
        averages = {
            name: ScoredAverage(**{**entry, "path": str(folder.root / entry["path"])})
            for name, entry in recorded["averages"].items()
        }
        return cls(str(folder.root), folder.read_history(), averages, str(folder.root / recorded["weights"]))

    def summary(self) -> str:
        """A table of each criterion's best epoch and its averages, with their validation scores."""
        rows: dict[str, tuple[str, str]] = {}
        for name, average in self.averages.items():
            best = f"{name.rpartition('.')[0]}.best"
            rows[best] = f"epoch {average.best_epoch}", _scores(average.best_scores)
            epochs_text = f"epochs {', '.join(map(str, average.epochs))}"
            rows[name] = (
                "steps {} to {}".format(*average.steps) if average.steps else epochs_text,
                _scores(average.scores),
            )
        names, epochs = max(map(len, rows)), max(len(text) for text, _ in rows.values())
        lines = [f"{name:<{names}}  {text:<{epochs}}  {scores}".rstrip() for name, (text, scores) in rows.items()]
        return "\n".join(map(escaped, [*lines, f"weights: {self.weights}"]))


def _scores(scores: Mapping[str, float]) -> str:
    texts = {name: f"{value:.5g}" if math.isfinite(_number(value)) else "not finite" for name, value in scores.items()}
    return "  ".join(f"{name} {text}" for name, text in texts.items())


def _number(value: float | None) -> float:
    """JSON has null for a score that was not finite."""
    return math.nan if value is None else value
