"""The plan for batches of a fixed number of rows, or of a fixed number for each width.

A round's visits are shuffled and sorted into *buckets*, one for each group and width. A bucket's chunks lie end to end,
and that line is cut into `batch_size` equal strips. Slot j takes from strip j, shuffled within a window of steps, so a
batch mixes far-apart records while reads stay local. Where reading means holding decoded row groups, a long line is
first cut into bands, and each band into strips. Only arrays with an entry per record are held.
"""

from typing import NamedTuple

import numpy as np

from raytrain.data.plan.buckets import bucket_keys, run_starts, turns
from raytrain.data.plan.protocol import ROWS_AT_A_TIME, Chunks, Round, shared_property
from raytrain.data.plan.random import below, hashed, permuted, stable_order
from raytrain.errors import InputError


class Buckets(NamedTuple):
    visits: np.ndarray  # sorted by bucket
    edges: np.ndarray  # visit i holds chunks edges[i] to edges[i + 1] of the line of all buckets
    firsts: np.ndarray  # each bucket's first visit
    choices: np.ndarray  # each bucket's width, by its place among the candidates
    sizes: np.ndarray  # the rows of each bucket's full batch
    chunks: np.ndarray
    steps: np.ndarray
    bands: np.ndarray  # each bucket's steps in a band, which is a whole number of windows
    windows: np.ndarray  # and in a window


class StripPlan:
    """Any step is found without going through earlier ones. Training drops each bucket's partial batch."""

    def __init__(self, round: Round) -> None:
        self._round, rules, groups = round, round.rules, round.catalog.groups
        varies = rules.sampled or rules.candidates > 1
        self.steady = not varies or (rules.chunking is None and groups is None)
        # Each visit gives a chunk at least, so with enough of them some bucket fills a batch however they fall.
        buckets = rules.candidates * (1 if groups is None else int(groups.max()) + 1)
        self.never_empty = len(round.visits) > buckets * (rules.batch_size - 1)

    def size(self) -> tuple[int, int, int]:
        buckets, rules = self._sorted(self._round.visits), self._round.rules  # their sizes need no shuffle
        if not buckets.steps.any():
            raise InputError(self._too_small(buckets))
        dropped = int((buckets.chunks % buckets.sizes).sum()) if rules.training else 0
        return int(buckets.steps.sum()), int(buckets.chunks.sum()) - dropped, dropped

    def chunks(self, start: int, stop: int) -> Chunks:
        buckets = self._buckets
        size = int(np.minimum(buckets.sizes, buckets.chunks).max())
        bucket, turn = turns(self._round, buckets.steps, start, min(stop, start + max(1, ROWS_AT_A_TIME // size)))
        slots = np.arange(size)
        places = self._places(bucket[:, None], turn[:, None], slots) + buckets.edges[buckets.firsts[bucket]][:, None]
        # Searching slot by slot goes through the line in order, which is much kinder to the cache.
        found = np.searchsorted(buckets.edges, places.T, side="right").T - 1
        rows = np.minimum(buckets.chunks[bucket] - turn * buckets.sizes[bucket], buckets.sizes[bucket])
        filled = slots < rows[:, None]
        found, places = found[filled], places[filled]
        return self._round.chunks(rows, buckets.choices[bucket], buckets.visits[found], places - buckets.edges[found])

    @shared_property
    def _buckets(self) -> Buckets:
        buckets = self._sorted(self._round.order())
        return buckets if self._round.rules.chunking else buckets._replace(visits=self._grouped_by_length(buckets))

    def _sorted(self, visits: np.ndarray) -> Buckets:
        catalog, rules = self._round.catalog, self._round.rules
        keys, counts = bucket_keys(self._round, visits)
        firsts = choices = np.zeros(1, np.int64)
        if isinstance(keys, np.ndarray):
            order = stable_order(keys)
            keys, counts, visits = keys[order], counts[order], visits[order]
            del order
            firsts = run_starts(keys)
            choices = keys[firsts] % rules.candidates
        edges = np.zeros(len(visits) + 1, np.int64)
        np.cumsum(counts, out=edges[1:])
        chunks = np.diff(edges[firsts], append=edges[-1])
        sizes = np.array(rules.width_rows)[choices] if rules.width_rows else np.full(len(chunks), rules.batch_size)
        steps = chunks // sizes if rules.training else -(-chunks // sizes)
        bands = -(-catalog.bands * len(visits) // len(catalog.usable))
        band = np.maximum(-(-steps // bands), 1)
        windows = np.minimum(band, min(rules.window, 2**31))
        return Buckets(visits, edges, firsts, choices, sizes, chunks, steps, -(-band // windows) * windows, windows)

    def _places(self, bucket: np.ndarray, turn: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Where in its bucket each slot's chunk lies."""
        rules, buckets = self._round.rules, self._buckets
        rows, chunks, steps = buckets.sizes[bucket], buckets.chunks[bucket], buckets.steps[bucket]
        if not rules.training:
            return turn * rows + slots
        window, band = buckets.windows[bucket], buckets.bands[bucket]
        first = turn - turn % window
        keys = hashed(hashed(self._round.key("window"), bucket), first)
        sizes = np.minimum(steps - first, window)
        if rules.chunking is None:
            return (first + permuted(keys, turn - first, sizes)) * rows + slots
        # The steps of a window share their permutations.
        _, once, which = np.unique(
            (first * len(buckets.steps) + bucket).ravel(), return_index=True, return_inverse=True
        )
        keys = hashed(keys[once], np.broadcast_to(slots, (len(once), len(slots))))
        band_start = turn - turn % band
        strips = band_start * rows + slots * np.minimum(steps - band_start, band)
        places = strips + (first - band_start) + permuted(keys, turn - first, sizes[once], which)
        # The strips begin anywhere on the line, or the chunks left over would always be the end of a record.
        return (places + (chunks * (self._round.key("rotation") % 2**20) >> 20)) % chunks

    def _grouped_by_length(self, buckets: Buckets) -> np.ndarray:
        """Whole sequences in batch order: the records of each window of steps are pooled and sorted by length."""
        catalog, rules = self._round.catalog, self._round.rules
        pools = np.arange(len(buckets.visits)) - np.repeat(buckets.firsts, buckets.chunks)

        def per_visit(values: np.ndarray) -> np.ndarray:
            return values if len(values) == 1 else np.repeat(values, buckets.chunks)

        if rules.training:
            band = per_visit(buckets.bands)
            left_over = pools >= per_visit(buckets.steps * rules.batch_size)
            band_start = pools // (band * rules.batch_size) * band
            pools -= band_start * rules.batch_size
            pools %= np.clip(per_visit(buckets.steps) - band_start, 1, band)
            pools += band_start
            del band, band_start
            pools //= per_visit(buckets.windows)
            np.copyto(pools, per_visit(buckets.steps + 1), where=left_over)
        else:
            pools //= per_visit(buckets.windows * rules.batch_size)
        pools += per_visit(np.cumsum(buckets.steps + 2) - (buckets.steps + 2))
        lengths = catalog.lengths.take(catalog.records(buckets.visits))
        if rules.training:  # lengths are blurred by a tenth, or a small corpus would form the same batches every time
            lengths *= below(self._round.key("blur"), buckets.visits, 51) + 230
        order = stable_order(lengths)
        del lengths
        pools = pools[order]
        return buckets.visits[order[stable_order(pools)]]

    def _too_small(self, buckets: Buckets) -> str:
        rules, number, grouped = self._round.rules, self._round.number, self._round.catalog.groups is not None
        size, total, most = int(buckets.sizes.min()), int(buckets.chunks.sum()), int(buckets.chunks.max())
        unit = "chunk" if rules.chunking else "record"
        found = f"{total:,} {unit}{'s' * (total != 1)}" + (f" in pass {number + 1} through it" if number else "")
        cures = ["lower data.batch_length" if rules.width_rows else f"lower data.batch_size to {most:,} or less"]
        if rules.epoch_records:
            cures.append("raise data.epoch_records")
        if total >= size:
            causes = {"width": len(set(buckets.choices)) > 1, "value of data.group_by": grouped}
            kind = " and ".join(cause for cause, applies in causes.items() if applies)
            found += f", but a batch has one {kind}, and the commonest has {most:,}"
            cures.append("use fewer widths (a range takes a step: 3000-4000:500)" if causes["width"] else "regroup")
        elif rules.chunking:
            cures.append("shorten data.chunk.length")
        return f"data.train: the data is smaller than one batch of {size:,}: it gives {found}; {', or '.join(cures)}"
