"""A run's history as charts, with the averaged epochs marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config import Criterion
from raytrain.nbest.ranking import History
from raytrain.reporting.charts import COLOURS, DENSE, Chart, Series
from raytrain.reporting.formatting import finite

MAX_CHARTS = 12  # a task may report a score for each of a thousand classes; the table has them all


@dataclass(frozen=True)
class Averaged:
    """A criterion's largest average, or while the run is not finished, the epochs that it would take."""

    criterion: Criterion
    epochs: Sequence[int]
    scores: Mapping[str, Any] | None


def score_names(history: History) -> list[tuple[str, str]]:
    """Each (phase, stat) of any epoch."""
    phases = ((phase, stats) for line in history for phase, stats in line.items() if isinstance(stats, Mapping))
    return list(dict.fromkeys((phase, stat) for phase, stats in phases for stat in stats))


def curve(history: History, phase: str, stat: str) -> list[tuple[float, float | None]]:
    """A score by epoch. An epoch without it is passed over, and one in which it was not finite leaves a gap."""
    return [(line["epoch"], finite(line[phase][stat])) for line in history if stat in (line.get(phase) or {})]


def split_set(key: str, sets: Sequence[str]) -> tuple[str | None, str]:
    """The named set and the stat of a key such as `clean.loss`. The set is None for a pooled score."""
    owner = max((name for name in sets if key.startswith(f"{name}.")), key=len, default=None)
    return owner, key.removeprefix(f"{owner}.") if owner else key


def curves(history: History, marks: Sequence[Averaged], sets: Sequence[str] = ()) -> list[Chart]:
    """One chart for each stat: the loss, then those that rank, then the others. Each named set has a line in it."""
    lines: dict[str, dict[str, tuple[str, str]]] = {}  # by stat and label
    for phase, key in score_names(history):
        owner, stat = split_set(key, () if phase == "train" else sets)
        lines.setdefault(stat, {})[f"{phase}.{owner}" if owner else phase] = phase, key
    ranking = {split_set(mark.criterion.stat, sets)[1]: mark for mark in reversed(marks)}
    stats = [stat for stat in dict.fromkeys(["loss", *reversed(ranking), *lines]) if stat in lines]
    labels = list(dict.fromkeys(["train", "valid", *(label for each in lines.values() for label in each)]))
    charts = []
    for stat in stats[:MAX_CHARTS]:
        series = {
            lines[stat][label]: Series(label, curve(history, *lines[stat][label]), COLOURS[at % len(COLOURS)])
            for at, label in enumerate(labels)
            if label in lines[stat]
        }
        added = []
        if mark := ranking.get(stat, marks[0] if marks else None):
            key = mark.criterion.stat if stat in ranking else stat
            added = _marks(series.get((mark.criterion.phase.key, key)), mark, key, len(marks) > 1)
        wide = len(history) > DENSE and (stat == "loss" or stat in ranking)
        charts.append(Chart(stat, [*series.values(), *added], wide=wide))
    return charts


def _marks(ranked: Series | None, mark: Averaged, stat: str, name_criterion: bool) -> list[Series]:
    """Rings on the averaged epochs of the curve that ranked them, and a line at their average's score."""
    if ranked is None or not mark.epochs:
        return []
    label = f"{len(mark.epochs)} best so far" if mark.scores is None else "averaged"
    if name_criterion:
        label += f" by {mark.criterion.name}"
    colour = COLOURS[3] if len(ranked.points) > DENSE else ranked.colour  # there they would be lost in their curve
    added = [Series(label, [point for point in ranked.points if point[0] in mark.epochs], colour, "rings")]
    if (level := finite((mark.scores or {}).get(stat))) is not None:
        ends = [(ranked.points[0][0], level), (ranked.points[-1][0], level)]
        added.append(Series("their average", ends, COLOURS[3], "dashed"))
    return added
