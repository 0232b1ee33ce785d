"""A set's records as prediction takes them: the plan of its passes, their batches, and whole records."""

import math
from typing import Any

import numpy as np

from raytrain.config import ChunkConfig, Config, DataConfig
from raytrain.config.length import in_samples
from raytrain.config.predict import PredictConfig
from raytrain.data.batch.layout import Layout
from raytrain.data.batch.read import Fields, measure, read
from raytrain.data.batch.transform import Transform
from raytrain.data.index.concat import Corpora
from raytrain.data.plan.chunking import Chunking
from raytrain.data.plan.protocol import Chunks, Rules
from raytrain.data.plan.random import hashed
from raytrain.errors import InputError
from raytrain.prediction.plan import PassPlan
from raytrain.task import Task, overrides

DEFAULT_ROWS = 16
PASS_BYTES = 16 << 20  # of input in a pass of several rows: about four minutes at 16 kHz


class Inputs:
    """Every record takes part, also one that is too short for a chunk of training or validation."""

    def __init__(self, corpora: Corpora, config: Config, task: Task) -> None:
        self.corpora, self.settings = corpora, config.predict or PredictConfig()
        self._chunk = _chunk(config, self.settings)
        self.grid = self._chunk.grid if self._chunk else 1  # chunks begin on its multiples
        self.layout = layout = _layout(corpora, config.data, self._chunk)
        self.sequential = any(chunk and chunk.sequential for chunk in map(config.data.chunking, (True, False)))
        self._transform = Transform(task, layout, False, False) if overrides(task, "transform") else None
        self._seed = Rules(1, None, training=False).key("transform")  # a record gets the draws that validation gives it
        self.audio_rates = {name: self._rate(name, rate) for name, rate in self.settings.audio_rates.items()}
        self.plan = self._plan(config)

    def batch(self, records: np.ndarray, starts: np.ndarray) -> Fields:
        """The rows of one pass, read and transformed as in validation, and padded as beside a full chunk.

        A prediction's frame rate is read from its shape, so that must not depend on which rows share the pass. Where
        all are short, `transform` also gets one of them with its padding, to show how long its results would be.
        """
        own = len(records)
        filler = self._transform and (self.plan.lengths[records] - starts).max() < self.plan.width
        if filler:
            records, starts = np.append(records, records[0]), np.append(starts, starts[0])
        seeds, slots = hashed(hashed(self._seed, records), starts), range(len(records))
        chunks = Chunks(np.array([0, len(records)]), np.array([self.plan.width]), records, starts, seeds)
        step = measure(self.layout, chunks)
        for lengths in step.lengths.values():  # a field at a lower rate may end before the last chunk begins
            np.maximum(lengths, 0, out=lengths)
        ((rows,),) = read(self.layout, step, [slots], [range(1)])
        for name in self.layout.hops if filler else ():
            step.lengths[name][-1] = rows.fields[f"{name}_lengths"][-1] = step.widths[name][0]
        fields = self._transform(step, slots, rows, None) if self._transform else rows.cut()
        return {name: values[:own] for name, values in fields.items()}

    def columns(self, number: int) -> dict[str, Any]:
        """A record's `utt_id`, and its fields that are not sequences."""
        numbers = np.array([number])
        columns: dict[str, Any] = {}
        for name, field in self.corpora.fields.items():
            if not field.sequence:
                value = self.corpora.values(name, numbers)[0]
                columns[name] = value.item() if isinstance(value, np.generic) else value
        return {"utt_id": self.id(number)} | columns | {"utt_id": self.id(number)}

    def record(self, number: int) -> dict[str, Any]:
        """The whole record, as `prepare` left it."""
        fields = self.corpora.fields
        rates = {f"{name}_sample_rate": field.sample_rate for name, field in fields.items() if field.sample_rate}
        sequences = {name: self.frames(number, name) for name in self.layout.sequences}
        return {"id": self.id(number)} | rates | self.columns(number) | sequences

    def frames(self, number: int, name: str, most: int | None = None) -> np.ndarray:
        """One sequence of a record, or its first `most` frames."""
        numbers = np.array([number])
        lengths = np.clip(self.corpora.lengths(name, numbers), None, most)
        return self.corpora.gather(name, numbers, np.zeros(1, np.int64), lengths, int(lengths[0]))[0]

    def id(self, number: int) -> str:
        return self.corpora.ids(np.array([number]))[0]

    def keeps_duration(self, name: str, frames: int, samples: int) -> bool:
        """Whether `name` is sound, and its `frames` last as long as `samples` of the input."""
        return name in self.audio_rates and frames * (self.layout.rate or 0) == samples * self.audio_rates[name]

    def _rate(self, name: str, given: int | None) -> int:
        if rate := given or self.layout.rate:
            return rate
        raise InputError(f"predict.audio: the input has no sample rate for '{name}' to keep; write {{{name}: 16000}}")

    def _plan(self, config: Config) -> PassPlan:
        data, layout, catalog = config.data, self.layout, self.layout.catalog()
        # Not the catalog's lengths, which end with the last frame of the slowest field.
        whole = self.corpora.all_lengths(layout.main) if layout.main else catalog.lengths
        lengths = np.where(catalog.lengths < 0, -1, whole)
        rows = self.settings.batch_size or data.micro_batch_size or min(data.batch_size or DEFAULT_ROWS, DEFAULT_ROWS)
        width = shift = 0
        if self._chunk:  # on the grid of all its hops, so that data with labels and data without are cut alike
            try:
                (width,) = self._chunk.widths(layout.rate)
            except ValueError as error:
                raise InputError(f"predict.chunk.length: {error}") from None
            shift = int(Chunking((width,), self._chunk.shift_ratio, grid=self.grid).shifts[0])
        budget = rows * (width or int(lengths.max()))
        if layout.main and not self.settings.batch_size:
            values = max(1, math.prod(self.corpora.fields[layout.main].shape))
            budget = PASS_BYTES // (4 * values)
            if (length := data.micro_batch_length or data.batch_length) and data.length_of in ([], [layout.main]):
                trained = in_samples(length, layout.rate, "data.batch_length")
                budget = min(budget, trained // values if data.length_unit == "values" else trained)
        return PassPlan(lengths, rows, budget, width, shift, self.sequential and shift == width, catalog.groups)


def without_batching(config: Config) -> Config:
    """For loading a set that is only predicted for: no rule of training's batches may refuse its records."""
    changes: dict[str, Any] = dict.fromkeys(("group_by", "batch_length", "micro_batch_length"))
    changes |= {"valid_chunk": "whole", "fold_length": [], "batch_size": config.data.batch_size or DEFAULT_ROWS}
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})


def _chunk(config: Config, settings: PredictConfig) -> ChunkConfig | None:
    training = config.data.chunk
    like = training if training and training.sequential else config.data.chunking(training=False) or training
    try:
        return settings.chunk.as_chunk(like) if settings.chunk else None
    except ValueError as error:
        raise InputError(f"predict.chunk: {error}") from None


def _layout(corpora: Corpora, data: DataConfig, chunk: ChunkConfig | None) -> Layout:
    """Data without labels lacks some of the fields that the config names."""
    fields = corpora.fields
    if chunk:
        hops = {name: hop for name, hop in chunk.hops.items() if name in fields}
        chunk = chunk.model_copy(update={"hops": hops, "whole": [name for name in chunk.whole if name in fields]})
    changes = {"valid_chunk": chunk or "whole", "group_by": data.group_by if data.group_by in fields else None}
    return Layout(corpora, data.model_copy(update=changes), training=False, key="predict.chunk")
