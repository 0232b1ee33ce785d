"""Several corpora read as one, with their records numbered through."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from raytrain.data.fields import Field
from raytrain.data.index.corpus import Corpus, Gather
from raytrain.data.storage.copy import empty
from raytrain.errors import InputError


class Corpora:
    """Has the fields that all of `parts` have. `key` is their config key, for errors."""

    def __init__(self, parts: Sequence[Corpus], key: str) -> None:
        self.parts, self.key = tuple(parts), key
        self.bounds = tuple(accumulate(map(len, parts), initial=0))
        names = dict.fromkeys(name for part in parts for name in part.fields)
        self.fields = {name: field for name in names if (field := self._common(name))}
        self.left_out = [name for name in names if name not in self.fields]

    def __len__(self) -> int:
        return self.bounds[-1]

    def all_lengths(self, field: str) -> np.ndarray:
        lengths = [part.lengths(field) for part in self.parts]
        return np.asarray(lengths[0]) if len(lengths) == 1 else np.concatenate(lengths)

    def locality(self) -> np.ndarray | None:
        """Row groups and neighbourhoods, numbered through. A record of a corpus that has none is one of its own."""
        found = [part.locality() for part in self.parts]
        if all(groups is None for groups in found):
            return None
        parts = zip(self.parts, found, strict=True)
        numbers = [np.arange(len(part)) if groups is None else groups.astype(np.int64) for part, groups in parts]
        firsts = accumulate((int(groups.max(initial=0)) + 1 for groups in numbers), initial=0)
        return np.concatenate([groups + first for groups, first in zip(numbers, firsts, strict=False)])

    def fetch_ahead(self, records: np.ndarray) -> None:
        owners = np.searchsorted(self.bounds, records, side="right") - 1
        for owner in np.unique(owners).tolist():
            self.parts[owner].fetch_ahead(records[owners == owner] - self.bounds[owner])

    def where(self, record: int) -> str:
        at = int(np.searchsorted(self.bounds, record, side="right")) - 1
        return self.parts[at].where(int(record) - self.bounds[at])

    def ids(self, records: np.ndarray) -> list[str]:
        return self._joined(records, lambda part, own: part.ids(own))

    def lengths(self, field: str, records: np.ndarray) -> np.ndarray:
        return self._joined(records, lambda part, own: part.lengths(field)[own], np.dtype(np.int64))

    def values(self, field: str, records: np.ndarray) -> np.ndarray | list:
        return self._joined(records, lambda part, own: part.values(field, own), self.fields[field].dtype)

    def gather(self, field: str, records: np.ndarray, starts: np.ndarray, counts: np.ndarray, width: int) -> np.ndarray:
        return self.locate(field, records, starts, counts)(slice(None), width)

    def locate(self, field: str, records: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Gather:
        if len(self.parts) == 1:
            return self.parts[0].locate(field, records, starts, counts)
        kind, owners, located = self.fields[field], np.searchsorted(self.bounds, records, side="right") - 1, []
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            own = records[rows] - self.bounds[owner]
            located.append((rows, self.parts[owner].locate(field, own, starts[rows], counts[rows])))

        def gather(part: slice, width: int) -> np.ndarray:
            first, stop, _ = part.indices(len(records))
            joined = empty((stop - first, int(width), *kind.shape), kind.dtype)
            for rows, read in located:
                if len(taken := rows[own := slice(*rows.searchsorted((first, stop)).tolist())]):
                    joined[taken - first] = read(own, width)
            return joined

        return gather

    def _joined(self, records: np.ndarray, read: Callable[..., Any], dtype: np.dtype | None = None) -> Any:
        """Ask each corpus for its own records, and put the answers in the order of `records`."""
        if len(self.parts) == 1:
            return read(self.parts[0], records)
        if not len(records):
            return [] if dtype is None else np.empty(0, dtype)
        owners = np.searchsorted(self.bounds, records, side="right") - 1
        joined: Any = np.empty(len(records), object) if dtype is None else None
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            found = read(self.parts[owner], records[rows] - self.bounds[owner])
            if joined is None:
                joined = empty((len(records), *found.shape[1:]), dtype)
            joined[rows] = np.fromiter(found, object) if dtype is None else found
        return joined.tolist() if dtype is None else joined

    def _common(self, name: str) -> Field | None:
        having = [part for part in self.parts if name in part.fields]
        first, field = having[0], having[0].fields[name]
        for part in self.parts:
            other = part.fields.get(name)
            if other is None and field.sequence:
                raise InputError(
                    f"{self.key}: {first.name} has the sequence field '{name}', but {part.name} has only "
                    f"{', '.join(part.fields)}; give both the same fields, with a source's rename or fields"
                )
            if other is not None and _kind(other) != _kind(field):
                raise InputError(
                    f"{self.key}: '{name}' is {_kind(field)} in {first.name}, but {_kind(other)} in {part.name}; "
                    "make them alike in Task.prepare, or leave it out with a source's fields"
                )
        rates = {rate: part.name for part in having if (rate := part.fields[name].sample_rate)}
        if len(rates) > 1:
            found = " and ".join(f"{rate} Hz in {corpus}" for rate, corpus in rates.items())
            raise InputError(f"{self.key}: '{name}' is at {found}; set data.sample_rate to resample them")
        if len(having) < len(self.parts):
            return None
        dtypes = [dtype for part in having if (dtype := part.fields[name].dtype) is not None]
        return replace(field, dtype=np.result_type(*dtypes) if dtypes else None, sample_rate=next(iter(rates), None))


def differences(train: Corpora, valid: Corpora) -> list[str]:
    """A line for each field that is of another kind in validation. Another sample rate is an error."""
    lines = []
    for name, field in train.fields.items():
        other = valid.fields.get(name, field)
        if field.sample_rate and other.sample_rate and field.sample_rate != other.sample_rate:
            raise InputError(
                f"'{name}' is at {field.sample_rate} Hz in {train.parts[0].where(0)} of data.train, but at "
                f"{other.sample_rate} Hz in {valid.parts[0].where(0)} of {valid.key}; set data.sample_rate to resample"
            )
        if _kind(other) != _kind(field):
            lines.append(f"'{name}' is {_kind(field)} in data.train, but {_kind(other)} in {valid.key}")
    return lines


def _kind(field: Field) -> str:
    if field.dtype is None:
        return "text"
    if field.sequence:
        return f"a sequence of shape ({', '.join(['time', *map(str, field.shape)])})"
    return f"an array of shape {tuple(field.shape)}" if field.shape else "a number"
