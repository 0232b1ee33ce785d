"""One source, indexed: what its records are, and how to read ranges of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from raytrain.data.fields import Field
from raytrain.data.storage.clips import read_files
from raytrain.data.storage.copy import empty
from raytrain.data.storage.fetches import fetch_ahead, fetches_of
from raytrain.data.storage.index_file import Index, load_index
from raytrain.data.storage.members import read_members
from raytrain.data.storage.reader import Ranges, Reader
from raytrain.data.storage.row_groups import read_tables
from raytrain.data.storage.shards import MappedChunks, is_mapped, read_shards
from raytrain.files import Location, is_uri

# By a field's storage.
READERS: dict[str, Reader] = {"shard": read_shards, "table": read_tables, "file": read_files, "member": read_members}

Gather = Callable[[slice, int], np.ndarray]  # reads a part of some located chunks, padded to a width


@dataclass(frozen=True)
class Corpus:
    """Records are numbered from 0. This pickles small: it names its index, which each process maps on first use."""

    name: str
    fields: dict[str, Field]
    fingerprint: str  # follows ids, order, lengths, values and content, but not where the files are
    skipped: int  # bad records that were left out
    size: int
    index_file: Location = field(repr=False)

    @classmethod
    def load(cls, name: str, index_file: Location) -> Self:
        index = load_index(index_file)
        return cls(name, index.fields, index.about["fingerprint"], index.about["skipped"], len(index), index_file)

    def __len__(self) -> int:
        return self.size

    @property
    def index(self) -> Index:
        return load_index(self.index_file)

    def lengths(self, field: str) -> np.ndarray:
        """Each record's frames in a sequence field: int64, read-only."""
        return self.index.numbers(f"length:{field}")

    def locality(self) -> np.ndarray | None:
        """Each record's row group or neighbourhood, if reading one record means reading all of that."""
        return next((self.index.numbers(name) for name in ("group", "neighbourhood") if self.index.has(name)), None)

    @property
    def in_neighbourhoods(self) -> bool:
        return self.index.has("neighbourhood")

    def is_fetched(self) -> bool:
        """Whether records come from a server with their neighbours."""
        return self.in_neighbourhoods and any(map(is_uri, self.locations()[1:]))

    def is_mapped(self) -> bool:
        """Whether all its sequences lie in shards on this node, so that reading them is only copying."""
        return all(is_mapped(self.index, name) for name in self.index.about["storage"])

    def fetch_ahead(self, records: np.ndarray) -> None:
        """Begin to bring these records to this node."""
        if self.in_neighbourhoods:
            firsts = np.sort(np.unique(self.index.numbers("neighbourhood")[records], return_index=True)[1])
            fields = [fetches_of(self.index, name, records[firsts]) for name in self.index.about["storage"]]
            fetch_ahead(fetch for record in zip(*fields, strict=True) for fetch in record)

    def ids(self, records: np.ndarray) -> list[str]:
        return self.index.ids(np.asarray(records, np.int64))

    def where(self, record: int) -> str:
        """A record's place, for errors: `train.csv line 7 (id 'a')`."""
        return self.index.where(int(record))

    def values(self, field: str, records: np.ndarray) -> np.ndarray | list[Any]:
        """A field that is not a sequence: a fresh array of numbers, or a list of anything else."""
        if self.fields[field].dtype is None:
            return self.index.objects(f"value:{field}", records)
        return self.index.numbers(f"value:{field}")[np.asarray(records, np.int64)]

    def gather(self, field: str, records: np.ndarray, starts: np.ndarray, counts: np.ndarray, width: int) -> np.ndarray:
        """A fresh array of `(len(records), width, *shape)`: `counts[i]` frames from `starts[i]`, then zeros.

        Ask for many chunks at once, in any order: each record, row group or shard is then visited once.
        """
        return self.locate(field, records, starts, counts)(slice(None), width)

    def locate(self, field: str, records: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Gather:
        """`gather`, for one part of these chunks after another. What needs no reading is done here, only once."""
        records, starts, counts = (np.asarray(each, np.int64) for each in (records, starts, counts))
        index, kind, counts = self.index, self.fields[field], np.maximum(counts, 0)
        outside = (starts < 0) | (starts + counts > self.lengths(field)[records])
        if (outside := outside & (counts > 0)).any():
            raise IndexError(f"a chunk of '{field}' does not fit {self.where(records[outside][0])}")
        read = READERS[index.about["storage"][field]]
        shortest, longest = (int(counts.min()), int(counts.max())) if len(counts) else (0, 0)
        mapped = MappedChunks(index, kind, records, starts, counts) if is_mapped(index, field) else None

        def gather(part: slice, width: int) -> np.ndarray:
            own = counts[part]
            padded = not shortest == longest == width
            if padded and own.max(initial=0) > width:
                raise IndexError(f"'{field}' of {self.where(records[part][np.argmax(own)])} does not fit its batch")
            out = empty((len(own), int(width), *kind.shape), kind.dtype)
            if not (mapped and mapped.fill(out, part)) and len(rows := np.flatnonzero(own)):
                read(index, kind, Ranges(rows, *(each[part][rows] for each in (records, starts, counts))), out)
            for row in np.flatnonzero(own < width).tolist() if padded else ():
                out[row, own[row] :] = 0
            return out

        return gather

    def locations(self) -> list[str]:
        """A few files that every node must be able to see: the index, and the first and last of each kind."""
        index = self.index
        kinds = [index.shard_locations, [path for path, *_ in index.about["groups"]]]
        kinds += [index.objects(name, [0, len(self) - 1]) for name in index.table.column_names if name[:5] == "path:"]
        ends = [str(path) for paths in kinds for path in paths[:1] + paths[-1:] if path]
        return list(dict.fromkeys([str(self.index_file), *ends]))
