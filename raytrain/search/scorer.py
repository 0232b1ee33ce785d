"""Builds averages and scores them, on all workers, with one model and one reading of the data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from raytrain.config import Criterion
from raytrain.config.steps import StepSet
from raytrain.config.train import SearchConfig
from raytrain.data.feed import Batch, Span
from raytrain.determinism import numerics
from raytrain.display import Event, show_nothing
from raytrain.files import Location
from raytrain.loop.evaluator import StoredScorer
from raytrain.loop.job import Job, Worker
from raytrain.metrics.meter import Meter, Scores
from raytrain.metrics.outputs import Scalar
from raytrain.nbest.averages import State, average_of
from raytrain.nbest.ranking import Choice
from raytrain.nbest.step_means import NoWindow
from raytrain.parallel.process_group import ProcessGroup
from raytrain.phase import TRAIN
from raytrain.prediction.scores import Rows
from raytrain.search.batchnorm import batch_norms, learnt_between, measure_statistics
from raytrain.search.bootstrap import Resampler
from raytrain.search.memory import Memory, RememberedInputs
from raytrain.store import atomic, names
from raytrain.store.folder import RunFolder
from raytrain.store.weights import read_weights


class _BatchMeter(Meter):
    """Also keeps each batch's stats apart, by phase."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(group)
        self.batches: dict[str, list[Sequence[Scores]]] = defaultdict(list)

    def add_scores(self, phase: str, scores: Sequence[Scores], grad_norm: Scalar | None = None) -> None:
        super().add_scores(phase, scores, grad_norm)
        self.batches[phase].append(scores)


@dataclass(frozen=True)
class Evaluation:
    """One model's scores on all sets, and what they were made of."""

    scores: dict[str, float]
    batches: Mapping[str, list[Sequence[Scores]]]  # this worker's shares, by `valid` or `valid.clean`
    rows: Rows  # on the main worker
    predicted: frozenset[str]  # the scores that came from those rows


class AverageScorer:
    """All workers call each method together."""

    def __init__(self, job: Job, worker: Worker, trained_on: int) -> None:
        memory = Memory((job.config.checkpoint.search or SearchConfig()).memory_mb)
        quiet = replace(worker, feed=partial(memory.feed, worker.feed), show=show_nothing)
        self._scorer = scorer = StoredScorer(job, quiet, trained_on, partial(RememberedInputs, memory))
        self._job, self._group, self._folder = job, worker.group, RunFolder(job.config.output)
        self._read = cache(read_weights)  # mapped, so this holds no memory; from an object store, one download
        self._norms = batch_norms(scorer.model.reducer.model) if job.config.checkpoint.refresh_batchnorm else {}

    def load(self, choice: Choice) -> dict[str, Tensor]:
        """Put an average in the model, and return the statistics that were measured for it. May raise `NoWindow`."""
        with self._shared(choice) as (file, state):
            self._scorer.model.load(file, state)
            if not (self._norms and choice.is_average):
                return {}
            statistics = self._measure_batchnorm(choice)
            self._scorer.model.load(file, state, statistics)
            return statistics

    def evaluate(self) -> Evaluation:
        """Of the weights in the model, on everything."""
        meter = _BatchMeter(self._group)
        scores, (predicted, rows) = self._steps(self._names, meter), self._predictions(self._names)
        return Evaluation(scores | predicted, meter.batches, rows, frozenset(predicted))

    def score(self, by: Criterion, predicted: bool) -> float:
        """With only the passes that the criterion needs: over its own set, and either `step`'s or `predict`'s."""
        name, _ = by.set_and_stat(self._names)
        sets = [name] if name else self._names
        scores = self._predictions(sets)[0] if predicted else self._steps(sets, Meter(self._group))
        return scores.get(by.stat, math.nan)

    def resampler(self, evaluation: Evaluation, by: Criterion) -> Resampler:
        """Only the main worker's result has all the records."""
        name, stat = by.set_and_stat(self._names)
        if by.stat not in evaluation.predicted:
            batches = evaluation.batches[f"valid.{name}" if name else "valid"]
            terms = np.array([_terms(batch, stat) for batch in batches]).reshape(-1, 2)
            return Resampler.of_means("batches", self._group.sum(terms))
        rows = [row for each, own in evaluation.rows.items() if name in (None, each) for row in own]
        if (sets := self._scorer.sets) and sets.has_own_score:
            return Resampler("records", len(rows), lambda drawn: sets.scored([rows[at] for at in drawn])[stat])
        values = [row.get(stat) for row in rows]
        terms = np.array([(value, 1) if isinstance(value, int | float) else (0, 0) for value in values], float)
        return Resampler.of_means("records", terms)

    @property
    def _names(self) -> list[str | None]:
        return [phase.set for phase in self._job.data.valid_phases()]

    def _steps(self, sets: Sequence[str | None], meter: Meter) -> dict[str, float]:
        spans = [span for span in self._scorer.spans if span.phase.set in sets]
        with self._scorer.open(spans) as stream:
            return self._scorer.scores(spans, stream, meter, predict=False)

    def _predictions(self, sets: Sequence[str | None]) -> tuple[dict[str, float], Rows]:
        if (scorer := self._scorer.sets) is None:
            return {}, {}
        rows, _ = scorer.measure(sets)
        return scorer.scores(rows), rows

    @contextmanager
    def _shared(self, choice: Choice) -> Iterator[tuple[Location, State | None]]:
        """The main worker builds the average. The others take it from a file, so that each reads only its shards."""
        group, file, state, missing = self._group, self._folder.root / names.CANDIDATE, None, None
        if group.rank == 0:
            try:
                state = average_of(self._folder, choice, self._beat, self._read)
            except NoWindow as error:
                missing = str(error)
            if state is not None and group.world_size > 1:
                self._folder.save_weights(names.CANDIDATE, state)
        if missing := group.from_main(missing):
            raise NoWindow(missing)
        yield file, state
        if len(group.gather_on_main("read")) > 1:
            atomic.remove(file)

    def _measure_batchnorm(self, choice: Choice) -> dict[str, Tensor]:
        """In training mode, on the first batches that the first epoch trained on."""
        config, scorer = self._job.config, self._scorer
        learnt = self._group.from_main(self._learnt(choice) if self._group.rank == 0 else set())
        spans, left = [], config.checkpoint.refresh_batchnorm or 0
        for first, last in StepSet(config.train.skip_steps).gaps(1, self._job.data.split(TRAIN).steps(1)):
            if count := min(left, last - first + 1):
                spans.append(Span(TRAIN, 1, first - 1, first - 1 + count))
                left -= count

        def batches() -> Iterator[Batch]:
            with scorer.open(spans) as stream:
                for span in spans:
                    scorer.task_step.carry.clear()
                    yield from scorer.batches(span, stream)

        scorer.model.modes.train()
        for start, layer in self._norms.items():
            layer.training &= start in learnt
        try:
            return measure_statistics(self._norms, scorer.task_step, batches())
        except Exception as error:
            error.add_note("for checkpoint.refresh_batchnorm, which runs `step` in training mode but without gradients")
            raise

    def _learnt(self, choice: Choice) -> set[str]:
        ending = names.STEP_MEAN if choice.over_steps else choice.criterion.variant
        ends = min(choice.epochs) - choice.over_steps, max(choice.epochs)
        earlier, later = (
            self._read(self._folder.root / names.epoch_file(each, ending)) if each else {} for each in ends
        )
        return learnt_between(earlier, later)

    def _beat(self, event: Event) -> None:
        self._group.beats += 1


def _terms(batch: Sequence[Scores], stat: str) -> tuple[float, float]:
    pairs = [(float(values[stat]), float(weight)) for values, weight in batch if stat in values and weight > 0]
    return math.fsum(value * weight for value, weight in pairs), math.fsum(weight for _, weight in pairs)


@contextmanager
def scoring(job: Job, worker: Worker, trained_on: int) -> Iterator[AverageScorer]:
    scorer = AverageScorer(job, worker, trained_on)
    with numerics(job.config.train):
        yield scorer


def refreshed_statistics(job: Job, worker: Worker, choices: Sequence[Choice], trained_on: int) -> list[Any]:
    """BatchNorm's statistics for each average, by the keys of its state dict."""
    with scoring(job, worker, trained_on) as scorer:
        return [scorer.load(choice) for choice in choices]
