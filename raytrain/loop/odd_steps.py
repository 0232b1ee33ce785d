"""Names the records of training steps that were not finite, or whose loss spiked."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from raytrain.data.split import Split
from raytrain.display import Line
from raytrain.loop.run import Run
from raytrain.metrics.meter import Numbers
from raytrain.metrics.spikes import RecentLosses

MAX_IDS = 64
MAX_ID_CHARACTERS = 200
# A run that has diverged must not flood its log: so many are named at once, and after that one in so many steps.
MAX_AT_ONCE = 20
STEPS_APART = 200

# Of each loss, for each step: the sum of loss x weight, and of the weights.
_Sums = dict[str, list[tuple[float, float]]]


class OddSteps:
    """It sees values only when the meter reads them anyway, so no step waits for its device or for other workers.

    The main worker judges, and looks an odd step's records up in the plan.
    """

    def __init__(self, run: Run, split: Split, turn_names: Sequence[str]) -> None:
        self._run, self._split = run, split
        self._names = [f"{name}_loss" if name else "loss" for name in turn_names]
        self._factor = run.config.train.spike_factor or math.inf
        self._scaled = run.config.train.precision == "fp16"
        self._places: list[tuple[int, int, int]] = []
        self._norms: list[float] = []
        self._sums: _Sums = {name: [] for name in self._names}
        self._recent = {name: RecentLosses() for name in self._names}
        self._named_until = 0  # each step that is named uses up STEPS_APART of the run's steps

    def begin_step(self) -> None:
        cursor = self._run.cursor
        self._places.append((cursor.step + 1, cursor.epoch, cursor.position))

    def read(self, steps: Sequence[tuple[Sequence[Numbers], float | None]]) -> None:
        """Take this worker's scores and the gradient's norm of some steps, in the order in which they began."""
        self._norms += [norm or 0.0 for _, norm in steps]
        for name, sums in self._sums.items():
            for scores, _ in steps:
                total = weight_sum = 0.0
                for values, weight in scores:
                    if weight > 0 and name in values:
                        total += values[name] * weight
                        weight_sum += weight
                sums.append((total, weight_sum))

    def sync(self) -> None:
        """Judge the steps that have been read. All workers call this together."""
        if not self._norms:
            return
        norms, everyone = self._norms, self._run.process_group.gather_on_main(self._sums)
        places, self._places = self._places[: len(norms)], self._places[len(norms) :]
        self._norms, self._sums = [], {name: [] for name in self._names}
        if everyone:
            columns = [_means([sums[name] for sums in everyone]) for name in self._names]
            for place, norm, *losses in zip(places, norms, *columns, strict=True):
                if problem := self._judge(norm, losses):
                    self._name(problem, *place)

    def state_dict(self) -> dict[str, Any]:
        recent = {name: losses.arguments() for name, losses in self._recent.items()}
        return {"recent": recent, "named_until": self._named_until}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = {name: RecentLosses(*state["recent"].get(name, ())) for name in self._names}
        self._named_until = state["named_until"]

    def _judge(self, norm: float, losses: Sequence[float | None]) -> str | None:
        problem = None
        for (name, recent), loss in zip(self._recent.items(), losses, strict=True):
            if loss is None:
                continue
            if not math.isfinite(loss):
                return f"{name} is {loss}"
            if recent.spikes(loss, self._factor):
                problem = problem or f"{name} spiked to {loss:.4g} from about {recent.median:.4g}"
        # fp16 finds its loss scale by letting gradients overflow, which is no fault of their records.
        return problem if math.isfinite(norm) or self._scaled else "the gradient is not finite"

    def _name(self, problem: str, step: int, epoch: int, position: int) -> None:
        run, latest = self._run, step + MAX_AT_ONCE * STEPS_APART
        if self._named_until + STEPS_APART > latest:
            return
        self._named_until = max(self._named_until, step) + STEPS_APART
        chunks = next(self._split.epochs.chunks(epoch, position, position + 1))
        ids = list(dict.fromkeys(self._split.corpora.ids(chunks.records)))
        named, last = [each[:MAX_ID_CHARACTERS] for each in ids[:MAX_IDS]], self._named_until + STEPS_APART > latest
        more = f" and {len(ids) - MAX_IDS:,} more, which `raytrain batch` lists" if len(ids) > MAX_IDS else ""
        text = f"step {step} (epoch {epoch}): {problem}; its records are {', '.join(map(repr, named))}{more}"
        if last:
            text += f". There are many such steps, so only one in {STEPS_APART} steps is named for now"
        run.show(Line(text, warning=True))
        event = {"step": step, "epoch": epoch, "problem": problem, "ids": named, "records": len(ids), "limited": last}
        run.writer.submit(partial(run.folder.add_event, "odd_step", **event))


def _means(by_worker: list[list[tuple[float, float]]]) -> list[float | None]:
    """Each step's loss over its global batch; None where it had no weight, as in a turn that was not taken."""
    sums = by_worker[0]
    for theirs in by_worker[1:]:
        sums = [(total + more, weight + added) for (total, weight), (more, added) in zip(sums, theirs, strict=True)]
    return [total / weight if weight else None for total, weight in sums]
