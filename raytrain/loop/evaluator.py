"""The one way that weights are scored: after an epoch, and for averages, soups and `raytrain evaluate`."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from raytrain.data.feed import Batch, Span
from raytrain.determinism import numerics
from raytrain.display import Progress, Show
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.loop.job import Job, Worker
from raytrain.loop.loader import take
from raytrain.loop.non_finite import NonFiniteLosses
from raytrain.metrics.meter import Meter
from raytrain.model.modes import Modes
from raytrain.optim.task_step import TaskStep
from raytrain.optim.turns import find_turn_names
from raytrain.parallel.dtensors import ModelState
from raytrain.parallel.micro_batches import on_device
from raytrain.parallel.parallelize import for_stored_weights
from raytrain.parallel.reducer import Reducer
from raytrain.phase import VALID, Phase
from raytrain.prediction.inputs import Inputs
from raytrain.prediction.samples import Samples
from raytrain.prediction.scores import SetScorer
from raytrain.store.notes import with_values
from raytrain.store.weights import load_weights, with_frozen


class Evaluator:
    """Adds up validation batches, and turns the totals into scores. All workers call each method together."""

    def __init__(self, task_step: TaskStep, meter: Meter, show: Show, scorer: SetScorer | None = None) -> None:
        self._task_step, self._meter, self._scorer = task_step, meter, scorer
        self._non_finite = NonFiniteLosses(task_step.reducer.group, show)
        self.set_scores: dict[str, float] = {}
        """What `predict` has found since `scores` was last called."""

    def run(self, phase: Phase, batches: Iterable[Batch]) -> None:
        """A named set counts twice: under its name, and in the pool of all sets."""
        for batch in batches:
            scores = self._task_step.validate(batch)
            self._meter.add_scores(phase.key, scores)
            if phase.set:
                self._meter.add_scores(f"{phase.key}.{phase.set}", scores)
            self._non_finite.add(batch, self._task_step.outputs)
        self._non_finite.report(".".join(filter(None, (phase.key, phase.set, "loss"))))

    def predict(self, phase: Phase) -> Samples:
        """Score all whole sets, under the key of `phase`, if the config asks for that. Returns a few predictions."""
        scores, samples = self._scorer() if self._scorer else ({}, {})
        self.set_scores |= {f"{phase.key}.{name}": value for name, value in scores.items()}
        return samples

    def scores(self, phases: Sequence[Phase]) -> dict[str, float]:
        """Of all that has been run in this epoch, such as `valid.loss` and then `valid.clean.loss`."""
        self._meter.sync()
        keys = tuple(f"{phase.key}." for phase in phases)
        sets = tuple(f"{phase.key}.{phase.set}." for phase in phases if phase.set)
        means = self._meter.since("epoch").means()
        if self._scorer:
            self._scorer.check_shared_names([name for name in self.set_scores if name in means])
        means, self.set_scores = means | self.set_scores, {}
        return {name: means[name] for name in sorted(means, key=lambda n: n.startswith(sets)) if name.startswith(keys)}


class StoredModel:
    """The task's model, for running the weights in a file. `meta_init` says that it is too large to be left whole."""

    def __init__(self, job: Job, worker: Worker, shard: bool = False) -> None:
        config = job.config
        self.reducer = for_stored_weights(config, job.task, worker.group, shard or config.train.meta_init)
        self.modes, self._run = Modes(self.reducer.model), config.output

    def load(
        self, file: Location, state: Mapping[str, Any] | None = None, changes: Mapping[str, Any] | None = None
    ) -> None:
        """The file's weights, or the `state` that it would hold, with any `changes`. Leaves the model in eval mode."""
        weights = load_weights(file, self._run) if state is None else with_frozen(state, file, [file.parent])
        weights = with_values(weights, changes or {})
        self.modes.train()  # as the files were written
        try:
            ModelState(self.reducer.model).load_state_dict(weights)
        except InputError as error:
            raise error.at(file) from None
        self.modes.eval()


def set_scorer(job: Job, worker: Worker, reducer: Reducer, inputs: Callable[..., Inputs] = Inputs) -> SetScorer | None:
    """None unless the config asks for predictions, and has a set to make them for."""
    if job.config.predict is None or not job.data.valid_phases():
        return None
    return SetScorer(job.config, job.task, job.data, reducer, worker.show, worker.interrupted, inputs)


class StoredScorer:
    """Runs validation for weights that no loop holds. All workers call each method together.

    `trained_on` is how many workers the run had: a forward pass takes no more rows than it did on one of them.
    """

    def __init__(self, job: Job, worker: Worker, trained_on: int, inputs: Callable[..., Inputs] = Inputs) -> None:
        self._data, self._worker, self._trained_on = job.data, worker, trained_on
        self.model = StoredModel(job, worker, shard=True)
        config, reducer = job.config, self.model.reducer
        self.task_step = TaskStep(config, job.task, reducer, find_turn_names(config.train, job.task, reducer.model))
        self.sets = set_scorer(job, replace(worker, interrupted=lambda: False), reducer, inputs)
        self.spans = [Span(phase, 1, 0, job.data.split(phase).steps(1)) for phase in job.data.valid_phases()]

    def open(self, spans: Sequence[Span]) -> closing[Generator[Batch, None, None]]:
        return closing(on_device(self._worker.feed(spans, self.model.reducer.share), self._worker.group.device))

    def batches(self, span: Span, stream: Iterator[Batch]) -> Iterator[Batch]:
        split = self._data.split(span.phase)
        for batch in take(stream, span):
            yield batch._replace(
                micro_batch_size=batch.micro_batch_size or split.pass_rows(batch.rows, self._trained_on)
            )
            if self._worker.group.rank == 0:
                self._worker.show(Progress(f"scoring {span.phase.set or ''}".strip(), batch.step + 1, span.stop))

    def scores(self, spans: Sequence[Span], stream: Iterator[Batch], meter: Meter, predict: bool) -> dict[str, float]:
        """Of the weights in the model, by the keys of history.jsonl's `valid`."""
        evaluator = Evaluator(self.task_step, meter, self._worker.show, self.sets)
        for span in spans:
            evaluator.run(span.phase, self.batches(span, stream))
        if predict:
            evaluator.predict(VALID)
        scores = evaluator.scores([span.phase for span in spans])
        return {name.removeprefix("valid."): value for name, value in scores.items()}


def score(job: Job, worker: Worker, files: Sequence[Location], trained_on: int = 1) -> list[dict[str, float]]:
    """The validation scores of each weights file. All workers call this together, and all get the result."""
    scorer, results = StoredScorer(job, worker, trained_on), []
    with numerics(job.config.train), scorer.open(scorer.spans * len(files)) as stream:
        for file in files:
            scorer.model.load(file)
            results.append(scorer.scores(scorer.spans, stream, Meter(worker.group), predict=True))
    return results
