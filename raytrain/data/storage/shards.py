"""A shard is an Arrow file of one record batch. Its sequences are read as plain bytes: mapped, or by range."""

import math
import os
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from hashlib import file_digest
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from raytrain.data.fields import Field
from raytrain.data.parallel_map import overlapped
from raytrain.data.storage import fetches
from raytrain.data.storage.copy import FEW_CHUNKS, WIDE_BYTES, Stored, copy_chunks, copy_rows
from raytrain.data.storage.index_file import Index, name_by_content, serialise, write_named_by_content
from raytrain.data.storage.ragged import Ragged
from raytrain.data.storage.raw import PCM_SCALE, File
from raytrain.data.storage.reader import Ranges, retrying
from raytrain.data.storage.remote import CHANGED, RemoteFile, Version
from raytrain.data.storage.short_rows import ShortRows
from raytrain.files import Location

CLOCK_SLACK_NS = 10**9  # a file's time may lag the clock, or count whole seconds
# Rows as narrow as this, and as many from each shard, are quicker to copy shard by shard than one by one.
_NARROW_BYTES, _MANY_ROWS = 1 << 10, 128


def is_mapped(index: Index, field: str) -> bool:
    return index.about["storage"][field] == "shard" and index.location.is_local


class MappedChunks:
    """Chunks of local shards, copied in the order of their rows, so that each shard costs little but its check."""

    def __init__(self, index: Index, field: Field, records: np.ndarray, starts: np.ndarray, counts: ArrayLike) -> None:
        self._shards, self._counts = index.numbers("shard")[records], np.asarray(counts)
        self._begins = starts + index.numbers(f"offset:{field.name}")[records]
        self._checked = partial(_local, index, field.name)

    def fill(self, out: np.ndarray, part: slice) -> bool:
        """Copy a part of the chunks; or return False, for `read_shards` to do it, or to retry and name a bad shard."""
        if not out.size:
            return False
        short = len(out) >= FEW_CHUNKS and out.strides[0] < WIDE_BYTES
        try:
            return (short and self._fill_short(out, part)) or self._fill_singly(out, part)
        except (OSError, ValueError, LookupError, pa.ArrowException):
            return False

    def _fill_singly(self, out: np.ndarray, part: slice) -> bool:
        numbers = set(shards := self._shards[part].tolist())
        if out.strides[0] <= _NARROW_BYTES and len(out) >= _MANY_ROWS * len(numbers):
            return False
        sources = {number: self._checked(number) for number in numbers}
        copy_rows(out, [sources[number] for number in shards], self._begins[part].tolist(), self._counts[part].tolist())
        return True

    def _fill_short(self, out: np.ndarray, part: slice) -> bool:
        sources, rows = self._short_rows
        touched = np.bincount(self._shards[part]).nonzero()[0].tolist()
        return all(self._checked(number) is sources[number] for number in touched) and rows.copy(out, part)

    @cached_property
    def _short_rows(self) -> tuple[dict[int, Stored], ShortRows]:
        """For all parts at once, and the shards as they were then."""
        used = np.bincount(self._shards) > 0
        sources = {number: self._checked(number) for number in used.nonzero()[0].tolist()}
        which = (np.cumsum(used) - 1)[self._shards]
        return sources, ShortRows(list(sources.values()), which, self._begins, self._counts)


def read_shards(index: Index, field: Field, ranges: Ranges, out: np.ndarray) -> None:
    def fill(part: Ranges, number: int, location: Location) -> None:
        shard, first = index.about["shards"][number], 0
        stored = shard["fields"][index.about["columns"][field.name]]
        if location.is_local:
            values = _local(index, field.name, number).values
        else:
            frame = np.dtype((stored["dtype"], field.shape))
            first, stop = int(part.starts.min()), int((part.starts + part.counts).max())
            file = RemoteFile(str(location), index.shard_versions.get(location, Version(shard["bytes"])))
            (fetch,) = fetches.fetches_of(index, field.name, part.records[:1])
            raw = fetches.read_at(file, fetch, (stop - first) * frame.itemsize, stored["byte"] + first * frame.itemsize)
            index.shard_versions[location] = file.version
            values = np.frombuffer(raw, frame)
        copy_chunks(out, part.rows, values, part.starts - first, part.counts, stored["scale"])

    ranges = ranges._replace(starts=ranges.starts + index.numbers(f"offset:{field.name}")[ranges.records])
    jobs, remote = [], not index.shard_locations[0].is_local
    for number, part in ranges.by(index.numbers("shard")[ranges.records]):
        runs, location = _requests(index, field, part) if remote else [part], index.shard_locations[number]
        jobs += [(run, location, fill, number, location) for run in runs]
    overlapped(lambda job: retrying(index, *job), jobs, remote)


def _requests(index: Index, field: Field, ranges: Ranges) -> list[Ranges]:
    """Ranges of one remote shard, in runs that lie close together and within one fetch."""
    parts = [ranges]
    for column in filter(index.has, (f"fetch:{field.name}", f"fetch_size:{field.name}")):
        parts = [each for part in parts for _, each in part.by(index.numbers(column)[part.records])]
    return [run for part in parts for run in part.runs()]


def write_shard(folder: Location, plain: dict[str, Any], sequences: dict[str, Ragged]) -> dict[str, Any]:
    """Returns the shard's entry in an index: its name, and each field's first byte, type, scale and frames."""
    stored = {}
    for name, ragged in sequences.items():
        values, scale = narrow(ragged.values)
        stored[name] = replace(ragged, values=values), scale
    table, fields = shard_table(plain, stored)
    content = serialise(table)
    written = pa.ipc.open_file(content).get_batch(0)
    for name, (ragged, _) in stored.items():
        fields[name]["byte"] = written[name].buffers()[-1].address - content.address if ragged.values.size else 0
    return {"name": write_named_by_content(folder, "shard", content).name, "bytes": content.size, "fields": fields}


def shard_table(plain: dict[str, Any], stored: dict[str, tuple[Ragged, float]]) -> tuple[pa.Table, dict[str, Any]]:
    """From narrowed sequences and their scales: the table, and its fields' entries, which lack their first bytes."""
    columns = plain | {name: _to_arrow(ragged.values, ragged.lengths) for name, (ragged, _) in stored.items()}
    scales = {f"scale:{name}": str(scale) for name, (_, scale) in stored.items() if scale != 1.0}
    fields = {
        name: {"byte": 0, "dtype": ragged.values.dtype.str, "scale": scale, "frames": len(ragged.values)}
        for name, (ragged, scale) in stored.items()
    }
    return pa.table(columns, metadata=scales), fields


def _local(index: Index, field: str, number: int) -> Stored:
    status = os.stat(index.shard_locations[number].path)
    return _checked(index, field, number, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=16384)
def _checked(index: Index, field: str, number: int, inode: int, size: int, changed_ns: int) -> Stored:
    """A field of a local shard whose file has this status. Raises if that is not the shard which was indexed."""
    shard, location = index.about["shards"][number], index.shard_locations[number]
    if size != shard["bytes"] or (
        changed_ns > index.loaded_ns - CLOCK_SLACK_NS and not _is_whole(location, changed_ns)
    ):
        raise OSError(CHANGED)
    stored = shard["fields"][index.about["columns"][field]]
    frame = np.dtype((stored["dtype"], index.fields[field].shape))
    return Stored(np.ndarray(stored["frames"], frame, _mapped(location.path, inode), stored["byte"]), stored["scale"])


@lru_cache(maxsize=16384)
def _is_whole(location: Location, changed_ns: int) -> bool:
    """A shard is named by its content."""
    with File(str(location)) as file:
        return name_by_content("shard", file_digest(file, "sha256")) == location.name


@lru_cache(maxsize=16384)
def _mapped(path: str, inode: int) -> np.ndarray:
    with pa.memory_map(path) as file:  # the mapping outlives the descriptor, so thousands of shards can stay mapped
        return np.frombuffer(file.read_buffer(), np.uint8)


def narrow(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Values as they are stored, and their scale. Samples that came from 16 bits go back to 16, with no loss."""
    if values.dtype.kind == "c":
        return np.ascontiguousarray(values, np.complex64), 1.0
    values = np.ascontiguousarray(values, np.float32 if values.dtype.kind == "f" else values.dtype.newbyteorder("="))
    if values.dtype.kind != "f" or not values.size:
        return values, 1.0
    for part in (values[:256], values):  # most other data is told by its first frames
        with np.errstate(invalid="ignore", over="ignore"):
            samples = (part * np.float32(1 / PCM_SCALE)).astype(np.int16)
        if not np.array_equal((samples * np.float32(PCM_SCALE)).view(np.int32), part.view(np.int32)):
            return values, 1.0
    return samples, PCM_SCALE


def _to_arrow(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    if values.dtype.kind == "c":  # Arrow has no complex numbers, and stores booleans as bits
        values = values[..., None].view(np.float32)
    elif values.dtype.kind == "b":
        values = values.view(np.uint8)
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]) if math.prod(values.shape[1:]) else ():
        array = pa.FixedSizeListArray.from_arrays(array, size)
    lengths = lengths if values.size else np.zeros_like(lengths)
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), array)
