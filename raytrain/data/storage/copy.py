"""Copying chunks into a block. Reading packed data costs little else, so this is tuned to the processor's caches."""

import math
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

SLAB_BYTES = 1 << 19  # converted at a time, so that it stays in the cache
WIDE_BYTES = 1 << 14  # from this size of chunk on, a Python loop beats a second copy
FEW_CHUNKS = 12  # below this many it does too, as a gather takes time to set up


class Stored:
    """Frames that lie one after another in memory, and the `scale` that makes them samples."""

    def __init__(self, values: np.ndarray, scale: float) -> None:
        self.values, self.scale, self.form = values, scale, (values.dtype, scale)
        self.bytes = values.reshape(-1).view(np.uint8).data  # quicker to slice and copy than an array
        self.buffer = pa.py_buffer(self.bytes)


def empty(shape: tuple[int, ...], dtype: DTypeLike | None) -> np.ndarray:
    """Like `np.empty`, from Arrow's memory pool.

    malloc gives a block's memory back to the system, and the page faults of the next block cost as much as filling it.
    The pool keeps it, and aligns it to 64 bytes, which spares the loop a copy of each batch.
    """
    dtype = np.dtype(dtype)
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * dtype.itemsize))


def copy_rows(out: np.ndarray, sources: list[Stored], begins: list[int], counts: list[int]) -> None:
    """Fill `out[i, :counts[i]]` from frame `begins[i]` of `sources[i]`. The rest of a row is undefined."""
    if {source.form for source in set(sources)} == {(out.dtype, 1.0)}:
        target, (row, frame, *_) = out.data.cast("B"), out.strides
        for at, source, begin, count in zip(range(0, len(target), row), sources, begins, counts, strict=True):
            target[at : at + count * frame] = source.bytes[begin * frame : (begin + count) * frame]
    else:
        for at, (source, begin, count) in enumerate(zip(sources, begins, counts, strict=True)):
            convert(out[at, :count], source.values[begin : begin + count], source.scale)


def copy_chunks(
    out: np.ndarray, rows: np.ndarray, values: np.ndarray, begins: np.ndarray, counts: np.ndarray, scale: float = 1.0
) -> None:
    """Fill `out[rows[i], :counts[i]]` from `values[begins[i]:]`, times `scale`. The rest of a row is undefined."""
    if len(rows) < FEW_CHUNKS or not 0 < out.strides[0] < WIDE_BYTES:
        _copy_singly(out, rows, values, begins, counts, scale)
        return
    last = len(values) - out.shape[1]  # the last place where a whole row of values begins
    if begins.max() > last:
        late = begins > last
        _copy_singly(out, rows[late], values, begins[late], counts[late], scale)
        rows, begins = rows[~late], begins[~late]
    if len(rows):
        # As sliding_window_view would make them, but sooner; this runs for every shard of every block.
        shape, strides = (last + 1, out.shape[1], *values.shape[1:]), (values.strides[0], *values.strides)
        windows = as_strided(values, shape, strides, writeable=False)
        _copy_in_slabs(out, rows, windows, begins, scale)


def _copy_singly(
    out: np.ndarray, rows: np.ndarray, values: np.ndarray, begins: np.ndarray, counts: np.ndarray, scale: float
) -> None:
    for row, begin, count in zip(rows.tolist(), begins.tolist(), counts.tolist(), strict=True):
        convert(out[row, :count], values[begin : begin + count], scale)


def _copy_in_slabs(out: np.ndarray, rows: np.ndarray, windows: np.ndarray, begins: np.ndarray, scale: float) -> None:
    consecutive = (rows[1:] - rows[:-1] == 1).all()  # these are converted in place, which spares a copy
    for first in range(0, len(rows), step := SLAB_BYTES // out.strides[0]):
        slab = windows[begins[first : first + step]]
        if consecutive:
            convert(out[rows[first] : rows[first] + len(slab)], slab, scale)
            continue
        slab = slab.astype(out.dtype, copy=False)
        if scale != 1.0:
            slab *= _factor(scale)
        out[rows[first : first + step]] = slab


def convert(target: np.ndarray, values: np.ndarray, scale: float) -> None:
    target[...] = values
    if scale != 1.0:
        target *= _factor(scale)  # while it is in the cache; a multiply that also converts is slower


@cache
def _factor(scale: float) -> np.ndarray:
    """A scalar would be made into an array at every multiply."""
    return np.array(scale, np.float32)
