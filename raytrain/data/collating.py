"""From the chunks that a transform returned to the padded arrays of a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raytrain.data.reading import Fields
from raytrain.errors import InputError

_NAMES = frozenset({"id", "utt_id"})  # a transform reads them, but cannot change them
_NARROWER = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(np.complex128): np.dtype(np.complex64)}


def columns_of(chunks: list[Any], where: Callable[[int], str]) -> Fields:
    """The values of each field, with lists of numbers and tensors as arrays. `where` names a chunk, for errors."""
    for at, chunk in enumerate(chunks):
        if type(chunk) is not dict and not isinstance(chunk, Mapping):
            raise InputError(f"{where(at)}: transform returned {type(chunk).__name__}; return the chunk, a dict")
        if chunk.keys() != chunks[0].keys() and (odd := (chunk.keys() ^ chunks[0].keys()) - _NAMES):
            name = min(odd, key=str)
            having, lacking = (at, 0) if name in chunk else (0, at)
            raise InputError(
                f"transform returned '{name}' for {where(having)}, but not for {where(lacking)}; "
                "return the same fields for every chunk"
            )
    return {name: _column([chunk[name] for chunk in chunks], name, where) for name in chunks[0] if name not in _NAMES}


def is_sequence(column: Any) -> bool:
    return isinstance(column, list) and isinstance(column[0], np.ndarray)


def collate(column: Any, width: int | None, double: bool) -> Any:
    """One field of a batch. Arrays are padded with zeros to `width`; float64 becomes float32 unless `double`."""
    if not is_sequence(column):
        narrow = isinstance(column, np.ndarray) and not double and _NARROWER.get(column.dtype)
        return column.astype(narrow) if narrow else column
    filled = [array for array in column if array.size] or column
    dtype = np.result_type(*{array.dtype for array in filled})
    width = max(map(len, column)) if width is None else width
    batch = np.empty((len(column), width, *filled[0].shape[1:]), dtype if double else _NARROWER.get(dtype, dtype))
    for row, array in zip(batch, column, strict=True):
        if len(array) == width and array.size:
            row[...] = array
            continue
        row[len(array) :] = 0
        if array.size:
            row[: len(array)] = array
    return batch


def _column(values: list[Any], name: str, where: Callable[[int], str]) -> Any:
    """An array of numbers, a list of arrays, or a list of other objects."""
    types = set(map(type, values))
    if types == {str}:
        return values
    if types == {int} or types == {float}:
        return np.array(values)
    arrays = list(map(_as_array, values))
    kinds = {_kind(array): at for at, array in enumerate(arrays) if array is None or array.shape != (0,)}
    if set(kinds) == {None}:
        return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    if len(kinds) > 1:
        first, second = list(kinds.values())[:2]
        raise InputError(
            f"transform returned '{name}' as {_describe(values[first])} for {where(first)}, but as "
            f"{_describe(values[second])} for {where(second)}; within a batch only the first axis (time) may differ"
        )
    return np.array(arrays) if set(kinds) == {"number"} else arrays


def _as_array(value: Any) -> np.ndarray | None:
    if type(value) is not np.ndarray:
        if isinstance(value, list | tuple) and not value:
            return np.zeros(0, np.int64)  # no tokens
        if not isinstance(value, int | float | complex | list | tuple) and not hasattr(value, "__array__"):
            return None
        try:
            value = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        except ValueError:  # ragged
            return None
    return value if value.dtype.kind in "biufc" else None


def _kind(array: np.ndarray | None) -> Any:
    return None if array is None else array.shape[1:] if array.ndim else "number"


def _describe(value: Any) -> str:
    array = _as_array(value)
    return f"an array of shape {array.shape}" if array is not None and array.ndim else type(value).__name__
