"""Short chunks from many sources, gathered in one call: Python takes longer to slice such a row than to copy it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.storage.copy import SLAB_BYTES, Stored, convert

# Arrow's binary view is four int32s: a length, a prefix that only comparisons read, a buffer and an offset there.
_LENGTH, _BUFFER, _OFFSET = 0, 2, 3
INLINE_BYTES = 12  # so few would have to lie in the view itself
REACH_BYTES = 1 << 31
_JOIN = pc.CastOptions.unsafe(pa.large_binary())


class ShortRows:
    """Row i has `counts[i]` frames of `sources[which[i]]`, from `begins[i]` on."""

    def __init__(self, sources: list[Stored], which: np.ndarray, begins: np.ndarray, counts: np.ndarray) -> None:
        self._sources, self._buffers = sources, [source.buffer for source in sources]
        self._which, self._begins, self._counts = which, begins, counts
        self._frame = sources[0].values.strides[0]
        frames = np.array([len(source.values) for source in sources])
        alike = all(source.form == sources[0].form and len(source.bytes) < REACH_BYTES for source in sources)
        self._widest = int(frames.min()) if alike else 0
        self._room = np.where(begins < 0, 0, frames[which] - begins)
        self._least_room = int(self._room.min())
        self._views = np.zeros((len(which), 4), np.int32)
        self._views[:, _BUFFER], self._views[:, _OFFSET] = which, begins * self._frame

    def copy(self, out: np.ndarray, part: slice) -> bool:
        """Fill `out` with a part of the rows, whose rests are undefined; or return False if views cannot do it."""
        (dtype, scale), width = self._sources[0].form, out.shape[1]
        if width > self._widest or width * self._frame <= INLINE_BYTES:
            return False
        views = self._views[part].copy()
        views[:, _LENGTH] = width * self._frame
        # Arrow checks no bounds. So a row that would pass its source's end takes other frames, and is copied again.
        late = np.flatnonzero(self._room[part] < width).tolist() if self._least_room < width else []
        for row in late:
            views[row, _OFFSET] = 0
        array = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *self._buffers])
        rows = np.ndarray(out.shape, dtype, pc.call_function("cast", [array], _JOIN).buffers()[-1])
        for first in range(0, len(out), step := max(SLAB_BYTES // out.strides[0], 1)):
            convert(out[first : first + step], rows[first : first + step], scale)
        for row in late:
            source, begin, count = (each[part][row] for each in (self._which, self._begins, self._counts))
            convert(out[row, :count], self._sources[source].values[begin : begin + count], scale)
        return True
