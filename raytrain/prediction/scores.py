"""Scores of whole sets: `Task.measure` for each record on the workers, then `Task.score` on the main one."""

from collections.abc import Callable, Container, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from raytrain.config import Config
from raytrain.data.split import Data
from raytrain.determinism import reseed
from raytrain.display import Line, Show
from raytrain.errors import InputError
from raytrain.metrics.set_names import refuse_set_prefixes
from raytrain.metrics.totals import Totals
from raytrain.parallel.reducer import Reducer
from raytrain.prediction.inputs import Inputs
from raytrain.prediction.methods import find_method
from raytrain.prediction.outputs import Prediction, describe, plain
from raytrain.prediction.predictor import Predictor
from raytrain.prediction.samples import Sample, Samples, brief, make_sample, sampled_records
from raytrain.seeds import derive_seed
from raytrain.task import Task

Rows = dict[str | None, list[Any]]  # by set, what `measure` gave for each record


class SetScorer:
    """Scores the weights that are in the model, on every validation set."""

    def __init__(
        self,
        config: Config,
        task: Task,
        data: Data,
        reducer: Reducer,
        show: Show,
        interrupted: Callable[[], bool],
        inputs: Callable[..., Inputs] = Inputs,
    ) -> None:
        self._seed, self._group, self._task = config.seed, reducer.group, type(task).__name__
        self._predictor = Predictor(config, task, reducer, show, interrupted)
        self._measure, self._score = find_method(task, "measure"), find_method(task, "score")
        self._sets = {phase.set: inputs(data.split(phase).corpora, config, task) for phase in data.valid_phases()}
        self._every, self._show, self._warned = config.predict.every if config.predict else 1, show, False
        self.has_own_score = self._score is not None

    def __call__(self) -> tuple[dict[str, float], Samples]:
        """Scores such as `wer` for all sets together, then `clean.wer`. All workers call this together, and get the
        same. The main one also gets a few predictions of each set."""
        rows, samples = self.measure(self._sets)
        return self.scores(rows), samples

    def measure(self, sets: Container[str | None]) -> tuple[Rows, Samples]:
        """The first half of a call, for some of the sets."""
        rows: Rows = {}
        samples: Samples = {}
        for name, inputs in self._sets.items():
            if name in sets:
                rows[name], samples[name] = self._measured(name, inputs)
        return rows, samples

    def scores(self, rows: Rows) -> dict[str, float]:
        """The second half."""
        scores = {}
        if self._group.rank == 0:
            scores = self.scored([row for own in rows.values() for row in own])
            refuse_set_prefixes(scores, rows, f"{self._task}.{'score' if self._score else 'measure'}")
            for name in filter(None, rows):
                scores |= {f"{name}.{key}": value for key, value in self.scored(rows[name]).items()}
        return self._group.from_main(scores)

    def trial(self) -> dict[str, Any]:
        """For `raytrain check`: predict and measure each set's shortest record. Returns what the last one gave."""
        found: dict[str, Any] = {}

        def take(inputs: Inputs, number: int, prediction: Prediction) -> None:
            make_sample(inputs, number, prediction)
            found["predict"], row = dict(prediction), self._row(inputs, number, prediction)
            if self._measure and isinstance(row, Mapping):
                found["measure"] = row

        for inputs in self._sets.values():
            shortest = min(np.flatnonzero(inputs.plan.counts), key=inputs.plan.lengths.__getitem__)
            self._predictor.run(inputs, partial(take, inputs), done=np.arange(len(inputs.corpora)) != shortest)
        return found

    def check_shared_names(self, names: list[str]) -> None:
        """A score takes the place of a stat of `step` with its name, which is sound only if it does in every epoch."""
        if not names:
            return
        both = f"{self._task}.step and the score of the whole set both give {names[0]}"
        if self._every > 1:
            raise InputError(f"{both}, so with predict.every its meaning would change between epochs; rename one")
        if self._group.rank == 0 and not self._warned:
            self._show(Line(f"{both}; the whole set's is kept. Rename one to see both", warning=True))
            self._warned = True

    def _measured(self, name: str | None, inputs: Inputs) -> tuple[list[Any], list[Sample]]:
        """On the main worker, each record's row in the set's order, and the samples."""
        rows: dict[int, Any] = {}
        samples: dict[int, Sample] = {}
        sampled = sampled_records(inputs)

        def take(number: int, prediction: Prediction) -> None:
            if number in sampled:  # first, since `measure` may change the prediction
                samples[number] = make_sample(inputs, number, prediction)
            rows[number] = self._row(inputs, number, prediction)
            if number in sampled and self._measure and isinstance(rows[number], Mapping):
                samples[number].texts["measures"] = brief(rows[number])

        self._predictor.run(inputs, take, f"predicting {name or ''}".strip())
        for their_rows, their_samples in self._group.gather_on_main((rows, samples)):
            rows |= their_rows
            samples |= their_samples
        return [rows[number] for number in sorted(rows)], [samples[number] for number in sorted(samples)]

    def _row(self, inputs: Inputs, number: int, prediction: Prediction) -> Any:
        if self._measure is None:
            return inputs.columns(number) | prediction if self._score else {}
        row = self._measure(inputs.record(number), prediction)
        if row is None or not (self._score or isinstance(row, Mapping)):
            raise InputError(f'{self._task}.measure returned {describe(row)}; return a dict, such as {{"errors": 2}}')
        return plain(row) if isinstance(row, Mapping) else row

    def scored(self, rows: list[Any]) -> dict[str, float]:
        """The scores of these rows, on this worker alone."""
        if self._score is None:
            return _means(rows)
        self._group.beats += 1
        reseed(derive_seed(self._seed, "score"), self._group.device)
        scores = self._score([copy(row) for row in rows])  # a named set's rows are scored twice
        if not isinstance(scores, Mapping):
            raise InputError(f'{self._task}.score returned {describe(scores)}; return a dict, such as {{"wer": 0.1}}')
        numbers = plain(scores)
        for name, value in numbers.items():
            if not isinstance(name, str) or not isinstance(value, int | float):
                raise InputError(
                    f"{self._task}.score returned {name!r} as {describe(value)}; give a number under a name"
                )
        return {name: float(value) for name, value in numbers.items()}


def _means(rows: list[Mapping[Any, Any]]) -> dict[str, float]:
    """Of each number, over the rows that have it."""
    totals = Totals()
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float):
                totals.add(str(name), [value], [1.0])
    return totals.means()
