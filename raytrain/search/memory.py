"""Data that a worker has read for one evaluation, kept for the next ones as far as it fits."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from raytrain.data.batch.read import Fields
from raytrain.data.feed import Batch, Feed, Share, Span
from raytrain.prediction.inputs import Inputs

T = TypeVar("T")


class Memory:
    """What comes first stays, since evaluations read in a cycle. It is pickled, for a task may change its batch."""

    def __init__(self, megabytes: int) -> None:
        self._free = megabytes << 20
        self._values: dict[Hashable, bytes] = {}
        self._batches: dict[Span, list[bytes]] = defaultdict(list)

    def recall(self, key: Hashable, read: Callable[[], T]) -> T:
        if key in self._values:
            return pickle.loads(self._values[key])
        if packed := self._pack(value := read()):
            self._values[key] = packed
        return value

    def feed(self, feed: Feed, spans: Sequence[Span], share: Share) -> Generator[Batch, None, None]:
        """`feed`, which is asked only for the batches that are not kept."""
        for span in spans:
            kept = self._batches[span]
            yield from map(pickle.loads, kept)
            if (start := span.start + len(kept)) < span.stop:
                with closing(feed([replace(span, start=start)], share)) as batches:
                    for batch in batches:
                        if packed := self._pack(batch):
                            kept.append(packed)
                        yield batch

    def _pack(self, value: Any) -> bytes | None:
        """None from the first value that does not fit."""
        packed = cloudpickle.dumps(value) if self._free > 0 else b""
        self._free -= len(packed)
        return packed if self._free > 0 else None


class RememberedInputs(Inputs):
    def __init__(self, memory: Memory, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._memory = memory

    def batch(self, records: np.ndarray, starts: np.ndarray) -> Fields:
        return self._memory.recall((self, records.tobytes(), starts.tobytes()), partial(super().batch, records, starts))

    def frames(self, number: int, name: str, most: int | None = None) -> np.ndarray:
        return self._memory.recall((self, number, name, most), partial(super().frames, number, name, most))
