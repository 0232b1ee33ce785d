"""A block: one worker's ready batches for consecutive steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from raytrain.data.batch.read import Fields, Rows
from raytrain.data.feed import Batch

_SMALL_BYTES = 1 << 16


@dataclass(frozen=True)
class Block:
    """Steps share a few big arrays, which pickle protocol 5 moves without copying."""

    first_step: int
    rank: int
    deals: list[tuple[int | None, tuple[range, ...]]]  # each step's `micro_batch_size` and `shares`
    contents: list[Rows]

    def __len__(self) -> int:
        return len(self.deals)

    def batches(self) -> Iterator[Batch]:
        """The batches, as views. A read-only array, as from Ray's object store, is copied a batch at a time."""
        last, shared, read_only = len(self) - 1, None, list[str]()
        for at, (content, (size, shares)) in enumerate(zip(self.contents, self.deals, strict=True)):
            if content.fields is not shared:
                shared = content.fields
                read_only = [name for name, values in shared.items() if _is_read_only(values)]
            fields = content.cut()
            for name in read_only:
                fields[name] = fields[name].copy()
            yield Batch(self.first_step + at, shares[-1].stop, shares[self.rank], fields, size, shares, last - at)


def _is_read_only(values: Any) -> bool:
    return isinstance(values, np.ndarray) and not values.flags.writeable


def pooled(batches: list[Fields]) -> list[Rows]:
    """Batches that were made one by one, with small neighbours of one shape joined: each array costs time to send."""
    contents = []
    for _, group in groupby(batches, key=_small_shape):
        alike = list(group)
        fields = {name: _joined([batch[name] for batch in alike]) for name in alike[0]} if alike[1:] else alike[0]
        edges = accumulate((len(batch.get("utt_id", ())) for batch in alike), initial=0)
        contents += [Rows(fields, *rows) for rows in pairwise(edges)]
    return contents


def _small_shape(batch: Fields) -> Any:
    """A large batch is like no other."""
    arrays = {name: values for name, values in batch.items() if isinstance(values, np.ndarray)}
    if sum(array.nbytes for array in arrays.values()) > _SMALL_BYTES:
        return id(batch)
    return list(batch), [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]


def _joined(parts: list[Any]) -> Any:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [value for part in parts for value in part]
