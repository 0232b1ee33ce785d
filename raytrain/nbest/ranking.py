"""Which epochs are best: pure functions of a run's history."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeGuard

from raytrain.config.criterion import Criterion
from raytrain.display import Line, Show, show_nothing
from raytrain.errors import InputError
from raytrain.phase import VALID

History = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Choice:
    """The mean of these epochs' weights, best first; or, `over_steps`, of the weights after each of their steps."""

    criterion: Criterion
    epochs: tuple[int, ...]
    over_steps: bool = False
    method: str = field(default="nbest", compare=False)

    @property
    def is_average(self) -> bool:
        return self.over_steps or len(self.epochs) > 1


def score(line: Mapping[str, Any], criterion: Criterion) -> float | None:
    """None where the score is absent or not finite."""
    value = _stats(line, criterion.phase.key).get(criterion.stat)
    return float(value) if _is_score(value) else None


def rank(history: History, criterion: Criterion) -> list[int]:
    """The saved epochs that have a score, best first. A tie goes to the earlier epoch."""
    sign = 1 if criterion.mode == "min" else -1
    phase, stat = criterion.phase.key, criterion.stat  # looked up once: this runs over all epochs after each
    scores = {line["epoch"]: _stats(line, phase).get(stat) for line in history if line.get("saved", True)}
    return [epoch for _, epoch in sorted((sign * value, epoch) for epoch, value in scores.items() if _is_score(value))]


def is_better(one: float | None, other: float, by: Criterion) -> bool:
    return one is not None and math.isfinite(one) and (one < other if by.mode == "min" else one > other)


def choose(history: History, criterion: Criterion, ns: Iterable[int], show: Show = show_nothing) -> list[Choice]:
    """One choice for each n that enough epochs rank for, smallest first; the best epoch alone if there is no such n."""
    ranked, wanted = rank(history, criterion), sorted(set(ns))
    if not ranked:
        reason = "it is NaN in every saved epoch" if is_reported(history, criterion) else no_such_score(history)
        show(Line(f"no epoch ranks by {criterion.name}, so it has no average: {reason}", warning=True))
        return []
    possible = [n for n in wanted if n <= len(ranked)]
    if skipped := ", ".join(str(n) for n in wanted[len(possible) :]):
        count = "1 epoch is" if len(ranked) == 1 else f"{len(ranked)} epochs are"
        instead = "" if possible else "; taking the best epoch alone (n = 1)"
        show(Line(f"{criterion.name}: skipping the average of n = {skipped}, as only {count} ranked{instead}"))
    return [Choice(criterion, tuple(ranked[:n])) for n in possible or [1]]


def judged_by(criterion: Criterion) -> Criterion:
    """What an average is compared in. It is scored on the validation set only, whatever ranked its epochs."""
    return Criterion(VALID, "loss", "min") if criterion.phase.training else criterion


def check_criteria(
    criteria: Sequence[Criterion], line: Mapping[str, Any], show: Show = show_nothing, key: str = "checkpoint.best"
) -> None:
    """Look for each criterion in an epoch's scores. Validation's criteria wait for an epoch that was validated.

    A name close to one that exists is taken for a slip, and refused. Any other may yet appear, and gets a warning.
    """
    for criterion in criteria:
        if not is_due([line], criterion) or is_reported([line], criterion):
            continue
        stats = _stats(line, criterion.phase.key)
        missing = f"{key}: epoch {line.get('epoch')} has no score '{criterion.name}'; {no_such_score([line])}"
        if not stats:
            hook = f" ({criterion.phase.key} needs the {criterion.variant} hook)" if criterion.variant else ""
            raise InputError(missing + hook)
        if near := _nearest(criterion.stat, list(stats)):
            raise InputError(f"{missing}; did you mean '{criterion.phase.key}.{near}'?")
        show(Line(f"{missing}. Until it appears, every epoch's weights are kept", warning=True))


def is_due(history: History, criterion: Criterion) -> bool:
    """Whether the criterion's score should have appeared by now."""
    phase = "train" if criterion.phase.training else "valid"
    complete = (line for line in history if phase == "train" or line.get("predicted", True))
    return any(_stats(line, phase) for line in complete) or is_reported(history, criterion)


def is_reported(history: History, criterion: Criterion) -> bool:
    return any(criterion.stat in _stats(line, criterion.phase.key) for line in history)


def no_such_score(history: History) -> str:
    """The end of a message about a score that does not exist: those that do."""
    known = sorted({f"{phase}.{stat}" for line in history for phase in line for stat in _stats(line, phase)})
    return f"the scores are {', '.join(known)}" if known else "there are no scores"


def _is_score(value: Any) -> TypeGuard[float]:
    return (type(value) is float or isinstance(value, Real)) and math.isfinite(value)


def _stats(line: Mapping[str, Any], phase: str) -> Mapping[str, Any]:
    stats = line.get(phase)
    return stats if type(stats) is dict or isinstance(stats, Mapping) else {}


def _nearest(stat: str, known: list[str]) -> str | None:
    lowered = {name.lower(): name for name in known}
    close = difflib.get_close_matches(stat.lower(), lowered, n=1, cutoff=0.5)
    close += [name for name in lowered if name.startswith(stat.lower()) or stat.lower().startswith(name)]
    return lowered[close[0]] if close else None
