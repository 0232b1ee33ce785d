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
from raytrain.config.train import SearchConfig
from raytrain.data.feed import Span
from raytrain.determinism import numerics
from raytrain.display import Event, show_nothing
from raytrain.loop.evaluator import StoredScorer
from raytrain.loop.job import Job, Worker
from raytrain.metrics.meter import Meter, Scores
from raytrain.metrics.outputs import Scalar
from raytrain.nbest.averages import average_of
from raytrain.nbest.ranking import Choice
from raytrain.nbest.step_means import NoWindow
from raytrain.parallel.process_group import ProcessGroup
from raytrain.phase import TRAIN
from raytrain.prediction.scores import Rows
from raytrain.search.batchnorm import learning_norms, measure_statistics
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
class Verdict:
    """One model's scores on all sets, and what they were made of."""

    scores: dict[str, float]
    batches: Mapping[str, list[Sequence[Scores]]]  # this worker's shares, by `valid` or `valid.clean`
    rows: Rows  # on the main worker
    predicted: frozenset[str]  # the scores that came from those rows


class Judge:
    """All workers call each method together."""

    def __init__(self, job: Job, worker: Worker, trained_on: int) -> None:
        memory = Memory((job.config.checkpoint.search or SearchConfig()).memory_mb)
        quiet = replace(worker, feed=partial(memory.feed, worker.feed), show=show_nothing)
        self._scorer = scorer = StoredScorer(job, quiet, trained_on, partial(RememberedInputs, memory))
        self._job, self._group, self._folder = job, worker.group, RunFolder(job.config.output)
        self._read = cache(read_weights)  # mapped, so this holds no memory; from an object store, one download
        scorer.model.modes.train()
        self._norms = learning_norms(scorer.model.reducer.model) if job.config.checkpoint.refresh_batchnorm else {}

    def load(self, candidate: Choice) -> dict[str, Tensor] | None:
        """Put it in the model. Returns the statistics that were measured for it, or None if there is no such mean.

        The main worker builds it. The others take it from a file, so that each reads its own shards alone.
        """
        group, file, state = self._group, self._folder.root / names.CANDIDATE, None
        if group.rank == 0:
            try:
                state = average_of(self._folder, candidate, self._beat, self._read)
            except NoWindow:
                state = None
            if state is not None and group.world_size > 1:
                self._folder.save_weights(names.CANDIDATE, state)
        if group.from_main(state is None):
            return None
        self._scorer.model.load(file, state)
        del state
        group.any([False])  # all have read the file
        if group.rank == 0 and group.world_size > 1:
            atomic.remove(file)
        return self._refresh() if self._norms and candidate.is_average else {}

    def verdict(self) -> Verdict:
        """Of the weights in the model, on everything."""
        meter = _BatchMeter(self._group)
        scores, (predicted, rows) = self._steps(self._names, meter), self._predictions(self._names)
        return Verdict(scores | predicted, meter.batches, rows, frozenset(predicted))

    def score(self, by: Criterion, predicted: bool) -> float:
        """With only the passes that the criterion needs: over its own set, and either `step`'s or `predict`'s."""
        name, _ = by.set_and_stat(self._names)
        sets = [name] if name else self._names
        scores = self._predictions(sets)[0] if predicted else self._steps(sets, Meter(self._group))
        return scores.get(by.stat, math.nan)

    def resampler(self, verdict: Verdict, by: Criterion) -> Resampler:
        """Only the main worker's result has all the records."""
        name, stat = by.set_and_stat(self._names)
        if by.stat not in verdict.predicted:
            batches = verdict.batches[f"valid.{name}" if name else "valid"]
            terms = np.array([_terms(batch, stat) for batch in batches]).reshape(-1, 2)
            return Resampler.of_means("batches", self._group.sum(terms))
        rows, sets = (
            [row for each, own in verdict.rows.items() if name in (None, each) for row in own],
            self._scorer.sets,
        )
        assert sets
        if sets.has_own_score:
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

    def _refresh(self) -> dict[str, Tensor]:
        """On the first epoch's first batches."""
        count = min(self._job.config.checkpoint.refresh_batchnorm or 0, self._job.data.split(TRAIN).steps(1))
        span = Span(TRAIN, 1, 0, count)
        with self._scorer.open([span]) as stream:
            return measure_statistics(self._norms, self._scorer.task_step, self._scorer.batches(span, stream))

    def _beat(self, event: Event) -> None:
        self._group.beats += 1


def _terms(batch: Sequence[Scores], stat: str) -> tuple[float, float]:
    pairs = [(float(values[stat]), float(weight)) for values, weight in batch if stat in values and weight > 0]
    return math.fsum(value * weight for value, weight in pairs), math.fsum(weight for _, weight in pairs)


@contextmanager
def judging(job: Job, worker: Worker, trained_on: int) -> Iterator[Judge]:
    judge = Judge(job, worker, trained_on)
    with numerics(job.config.train):
        yield judge


def refreshed_statistics(job: Job, worker: Worker, choices: Sequence[Choice], trained_on: int) -> list[Any]:
    """BatchNorm's statistics for each average, by the keys of its state dict."""
    with judging(job, worker, trained_on) as judge:
        return [judge.load(choice) for choice in choices]
