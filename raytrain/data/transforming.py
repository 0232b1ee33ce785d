"""Running `Task.transform` on each chunk, and padding its results as the global batch would be padded.

A worker transforms only its own slots, yet must pad to the longest result of the global batch. It can tell that length
from the plan if each result has a fixed length or the length of an input field, which a sample of chunks shows. Where
that is not so, it transforms the other workers' slots too.
"""

from __future__ import annotations

import warnings
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from raytrain.data.collating import collate, columns_of, is_sequence
from raytrain.data.corpora import Corpora
from raytrain.data.draws import hashed
from raytrain.data.reading import Fields, Steps, read
from raytrain.errors import InputError
from raytrain.task import Task

# For each sequence that the transform returns, what its length seems to be: an input field's, or a constant.
Forecast = dict[str, set[str | int]]
_SAMPLE = 32
_SMALLEST_SAMPLE = 8


class _Seed(ISpawnableSeedSequence):
    """Seeds a generator from bits that are hashed already, several times as fast as a SeedSequence does."""

    def __init__(self, words: np.ndarray) -> None:
        self._words = words
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        if n_words == len(self._words) and dtype is np.uint64:
            return self._words
        return np.random.SeedSequence(self._words).generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        self._parent = self._parent or np.random.SeedSequence(self._words)
        return self._parent.spawn(n_children)


@dataclass(frozen=True)
class Transform:
    task: Task
    corpora: Corpora
    training: bool
    exact: bool

    def batch(self, step: Steps, slots: range, fields: Fields, forecast: Forecast | None) -> Fields:
        """`slots` of one step, transformed. `fields` is what was read for them."""
        if not slots:
            return {}
        ids, rows = fields["utt_id"], int(step.chunks.rows[0])
        chunks = self._apply(step, slots, fields)
        columns = self._columns(step, slots, chunks)
        expected = None if forecast is None else _expected(step, forecast)
        lengths = _lengths(columns)
        if len(slots) < rows:
            if expected is not None and _part(expected, slots) == lengths:
                lengths = expected
            else:
                columns = self._whole_batch(step, slots, chunks)
                lengths = _lengths(columns)
                columns = {name: column[slots.start : slots.stop] for name, column in columns.items()}
                if expected is not None and _widths(step, expected) != _widths(step, lengths):
                    self._forecast_failed()
        widths, batch = _widths(step, lengths), {}
        for name, column in columns.items():
            source = self.corpora.fields.get(name)
            double = source is not None and source.dtype in (np.float64, np.complex128)
            batch[name] = collate(column, widths.get(name), double)
            if name in widths and f"{name}_lengths" not in columns:
                batch[f"{name}_lengths"] = np.array([len(array) for array in column], np.int64)
        return {**batch, "utt_id": ids}

    def forecast(self, step: Steps) -> Forecast | None:
        """What one step's chunks show of the lengths that the transform returns; None if they follow no rule."""
        rows = int(step.chunks.rows[0])
        if rows < _SMALLEST_SAMPLE:
            return None
        slots = range(min(rows, _SAMPLE))
        rules: Forecast = {}
        for _ in range(-(-_SAMPLE // len(slots))):
            chunks = self._apply(step, slots, read(self.corpora, step, [slots])[0].cut())
            for name, lengths in _lengths(self._columns(step, slots, chunks)).items():
                fitting: set[str | int] = {lengths[0]} if len(set(lengths)) == 1 else set()
                fitting |= {field for field in step.extents if _counts(step, field)[: len(slots)] == lengths}
                rules[name] = rules.get(name, fitting) & fitting
            step = step._replace(chunks=step.chunks._replace(seeds=hashed(1, step.chunks.seeds)))
        return rules if all(rules.values()) else None

    def _apply(self, step: Steps, slots: range, fields: Fields) -> list[Any]:
        """Each chunk goes in without its padding, and with values of its own, which the transform may overwrite."""
        inputs = {"id": fields["utt_id"], "utt_id": fields["utt_id"]}
        for name in self.corpora.fields:
            values = fields[name]
            if name in step.extents:
                counts = fields[f"{name}_lengths"].tolist()
                inputs[name] = [row[:count] for row, count in zip(values, counts, strict=True)]
            elif isinstance(values, list):
                inputs[name] = [value if type(value) is str else deepcopy(value) for value in values]
            else:
                inputs[name] = values
        seeds = step.chunks.seeds[0, slots.start : slots.stop, None]
        words = hashed(seeds, np.broadcast_to(np.arange(4), (len(slots), 4)))
        transform, results = self.task.transform, []
        for slot, seed, *values in zip(slots, words, *inputs.values(), strict=True):
            rng = np.random.Generator(np.random.PCG64(_Seed(seed)))
            try:
                results.append(transform(dict(zip(inputs, values, strict=True)), rng, self.training))
            except Exception as error:
                error.add_note(f"in {type(self.task).__name__}.transform, on {self._where(step, slot)}")
                raise
        return results

    def _whole_batch(self, step: Steps, slots: range, chunks: list[Any]) -> Fields:
        rows = int(step.chunks.rows[0])
        before, after = (
            self._apply(step, others, read(self.corpora, step, [others])[0].cut()) if others else []
            for others in (range(slots.start), range(slots.stop, rows))
        )
        return self._columns(step, range(rows), before + chunks + after)

    def _columns(self, step: Steps, slots: range, chunks: list[Any]) -> Fields:
        return columns_of(chunks, lambda at: self._where(step, slots[at]))

    def _where(self, step: Steps, slot: int) -> str:
        record, start, width = step.chunks.records[0, slot], step.chunks.starts[0, slot], step.chunks.widths[0]
        return self.corpora.where(record) + (f", chunk {start}:{start + width}" if width else "")

    def _forecast_failed(self) -> None:
        message = (
            f"{type(self.task).__name__}.transform changes lengths now and then, so workers may pad a batch "
            "differently; set data.varying_lengths: true"
        )
        if self.exact:
            raise InputError(f"{message}, which train.exact needs for such a transform")
        warnings.warn(message, stacklevel=1)


def _counts(step: Steps, field: str) -> list[int]:
    return step.extents[field].counts[0, : step.chunks.rows[0]].tolist()


def _part(lengths: dict[str, list[int]], slots: range) -> dict[str, list[int]]:
    return {name: own[slots.start : slots.stop] for name, own in lengths.items()}


def _lengths(columns: Fields) -> dict[str, list[int]]:
    return {name: list(map(len, column)) for name, column in columns.items() if is_sequence(column)}


def _expected(step: Steps, forecast: Forecast) -> dict[str, list[int]] | None:
    """The lengths of the global batch's results, unless the rules that fitted the sample disagree here."""
    expected, rows = {}, int(step.chunks.rows[0])
    for name, rules in forecast.items():
        first, *others = (_counts(step, rule) if isinstance(rule, str) else [rule] * rows for rule in rules)
        if any(other != first for other in others):
            return None
        expected[name] = first
    return expected


def _widths(step: Steps, lengths: dict[str, list[int]]) -> dict[str, int]:
    """The longest result. A field whose lengths the transform kept also keeps its padding to the chunk's width."""
    return {
        name: int(step.extents[name].widths[0]) if name in step.extents and own == _counts(step, name) else max(own)
        for name, own in lengths.items()
    }
