"""Reading planned chunks: they are located once for many steps, and gathered once for each block, field and shape."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from raytrain.data.batch.layout import Layout, in_frames
from raytrain.data.plan.protocol import Chunks

Fields = dict[str, Any]
_OBJECT_BYTES = 32  # a guess at an id or a text


class Steps(NamedTuple):
    """Consecutive steps: all that is known of them without reading."""

    chunks: Chunks
    lengths: dict[str, np.ndarray]  # of each row, in each sequence field
    widths: dict[str, np.ndarray]  # what each step's global batch is padded to

    def pick(self, start: int, stop: int) -> "Steps":
        edges, widths, *others = self.chunks
        rows = slice(edges[start], edges[stop])
        return Steps(
            Chunks(edges[start : stop + 1] - edges[start], widths[start:stop], *(each[rows] for each in others)),
            {name: each[rows] for name, each in self.lengths.items()},
            {name: each[start:stop] for name, each in self.widths.items()},
        )


class Rows(NamedTuple):
    """One step's rows, within arrays that it may share with other steps."""

    fields: Fields
    start: int
    stop: int

    def cut(self) -> Fields:
        rows = slice(self.start, self.stop)
        return {name: values[rows] for name, values in self.fields.items()}


def measure(layout: Layout, chunks: Chunks) -> Steps:
    lengths, widths = {}, {}
    for name in layout.sequences:
        whole = layout.corpora.lengths(name, chunks.records)
        if hop := layout.hops.get(name):
            widths[name] = in_frames(chunks.widths, hop)
            lengths[name] = np.minimum(
                whole - in_frames(chunks.starts, hop), np.repeat(widths[name], np.diff(chunks.edges))
            )
        else:
            lengths[name], widths[name] = whole, np.maximum.reduceat(whole, chunks.edges[:-1])
    return Steps(chunks, lengths, widths)


def row_bytes(layout: Layout, steps: Steps) -> np.ndarray:
    """The size of one row of each step."""
    sizes = np.full(len(steps.chunks.widths), _OBJECT_BYTES)
    for name, field in layout.corpora.fields.items():
        each = _OBJECT_BYTES if field.dtype is None else field.dtype.itemsize * math.prod(field.shape)
        sizes += each * steps.widths[name] + 8 if field.sequence else each
    return sizes


def read(layout: Layout, steps: Steps, slots: list[range], blocks: list[range]) -> Iterator[list[Rows]]:
    """The given slots of each step, for one block of steps after another. Steps of equal widths share arrays."""
    shapes = list(zip(*(each.tolist() for each in steps.widths.values()), strict=True)) or [()] * len(slots)
    order: list[int] = []  # the steps, as their rows are read
    gathers: list[list[tuple[slice, int]]] = []  # each block's parts of those rows, with a step that has their widths
    places = [(0, 0, 0)] * len(slots)  # each step's gather in its block, from 1, and its rows there
    done = 0
    for block in blocks:
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for step in filter(slots.__getitem__, block):
            by_shape.setdefault(shapes[step], []).append(step)
        gathers.append([])
        for number, alike in enumerate(by_shape.values(), 1):
            size = 0
            for step in alike:
                places[step] = number, size, (size := size + len(slots[step]))
            gathers[-1].append((slice(done, done := done + size), alike[0]))
            order += alike
    begins, sizes = np.array([(slots[step].start, len(slots[step])) for step in order], np.int64).reshape(-1, 2).T
    rows = np.arange(done) + np.repeat(steps.chunks.edges[order] + begins - (np.cumsum(sizes) - sizes), sizes)
    fields_of = _locate(layout, steps, rows)
    for block, parts in zip(blocks, gathers, strict=True):
        found = [{}, *starmap(fields_of, parts)]
        yield [Rows(found[number], start, stop) for number, start, stop in places[block.start : block.stop]]


def read_rows(layout: Layout, steps: Steps, rows: np.ndarray | list[int]) -> Fields:
    """Any rows of one step."""
    return _locate(layout, steps, rows)(slice(None), 0)


def _locate(layout: Layout, steps: Steps, rows: np.ndarray | list[int]) -> Callable[[slice, int], Fields]:
    """A function that reads a part of `rows`, padded to the widths of a step."""
    corpora, records, starts = layout.corpora, steps.chunks.records[rows], steps.chunks.starts[rows]
    plain, ids, sequences = [name for name in corpora.fields if name not in steps.lengths], corpora.ids(records), []
    for name, widths in steps.widths.items():
        lengths, hop = steps.lengths[name][rows], layout.hops.get(name)
        gather = corpora.locate(name, records, in_frames(starts, hop) if hop else np.zeros_like(starts), lengths)
        sequences.append((name, gather, lengths, widths.tolist()))

    def fields_of(part: slice, step: int) -> Fields:
        fields: Fields = {name: corpora.values(name, records[part]) for name in plain}
        for name, gather, lengths, widths in sequences:
            fields[name], fields[f"{name}_lengths"] = gather(part, widths[step]), lengths[part]
        if layout.positions:
            fields["chunk_start"] = starts[part]
        fields["utt_id"] = ids[part]
        return fields

    return fields_of
