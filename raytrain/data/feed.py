"""What the loop asks of the data, and what it gets."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.phase import Phase


@dataclass(frozen=True)
class Span:
    """Steps `start` to `stop` (exclusive, from 0) of one epoch (from 1) of a phase, whose variant is None."""

    phase: Phase
    epoch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Share:
    """The slots of each global batch that one worker takes, in whole `unit`s of rows, or if None micro-batches."""

    rank: int = 0
    world_size: int = 1
    unit: int | None = 1

    def deal(self, rows: int, micro_batch_size: int | None = None, lanes: int | None = None) -> tuple[range, ...]:
        """Each worker's consecutive slots. The first workers take the remainder; the last may get none.

        With `lanes`, the slots are dealt as for that many rows, so that none moves when the last ones have left.
        """
        unit = self.unit or micro_batch_size or 1
        each, extra = divmod(-(-(lanes or rows) // unit), self.world_size)
        edges = [min((rank * each + min(rank, extra)) * unit, rows) for rank in range(self.world_size + 1)]
        return tuple(map(range, edges, edges[1:]))


class Batch(NamedTuple):
    """One worker's share of one global batch."""

    step: int  # within its epoch, from 0
    rows: int  # of the global batch
    slots: range  # which of them these are
    # Each value has one entry per slot: a writable array that shares memory with no other batch, or a list (text).
    # Arrays are padded to the global batch's width. There are no fields where there are no slots.
    fields: dict[str, Any]
    micro_batch_size: int | None = None  # rows of a forward pass in this step; None: all of the share
    shares: tuple[range, ...] = ()  # every worker's slots, by rank
    at_hand: int = 0  # the batches after this one that its feed has read already


# Yields one Batch for every step of every span, in order. Closing it ends any reading ahead.
Feed = Callable[[Sequence[Span], Share], Generator[Batch, None, None]]
