"""`batch["carry"]`: what a step leaves for the next chunk of each row, where chunks come in sequence."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from raytrain.config.data import DataConfig
from raytrain.data.feed import Batch
from raytrain.errors import InputError
from raytrain.parallel.process_group import ProcessGroup
from raytrain.store.snapshot import encode

T = TypeVar("T")
Values = dict[str, Any]  # tensors, or tuples, lists and dicts of them


class Carry:
    """A record keeps its slot, and a slot its worker, for a whole epoch. So no step sends a carry anywhere.

    A checkpoint holds the carries of all slots, and each worker of a resume picks out its own.
    """

    def __init__(self, data: DataConfig, group: ProcessGroup) -> None:
        self._data, self._group, self._in_use = data, group, data.carries
        self._found: dict[range, Values] = {}  # as the step before left them, by the slots of its micro-batches
        self._left: dict[range, Values] = {}

    def begin(self, batch: Batch, training: bool) -> None:
        """Once for each batch. A pass that is not in sequence finds an empty dict, so one `step` serves for both."""
        if self._in_use:
            goes_on = batch.step and (chunk := self._data.chunking(training)) and chunk.sequential
            self._found, self._left = self._left if goes_on else {}, {}

    def clear(self) -> None:
        """The next batch finds an empty dict, as an epoch's first does."""
        self._left = {}

    def call(self, step: Callable[[dict[str, Any]], T], fields: dict[str, Any], slots: range) -> T:
        """`step` of a micro-batch's fields and its carry. Each optimizer's turn finds the same, and may add to it."""
        if not self._in_use:
            return step(fields)
        if "carry" in fields:
            raise InputError('the data has a field named carry, but batch["carry"] is for state; rename that field')
        if not slots and "chunk_start" in fields:  # a filler has no carry, so its rows must seem to begin records
            fields = fields | {"chunk_start": torch.zeros_like(fields["chunk_start"])}
        given = tree_map(lambda value: _cleared(value, fields["chunk_start"] == 0), self._of(slots))
        carry, before = dict(given), {name: _identity(value) for name, value in given.items()}
        result = step(batch := fields | {"carry": carry})
        if slots:
            left = self._left.setdefault(slots, {})
            for name, value in left_in(batch, carry).items():
                if name not in left or _identity(value) != before.get(name):
                    left[name] = checked(name, value, len(slots))
        return result

    def state_dict(self) -> list[tuple[int, int, Values]]:
        if not self._in_use:
            return []
        own = [(slots.start, slots.stop, tree_map(Tensor.cpu, values)) for slots, values in self._left.items()]
        return [piece for theirs in self._group.gather_on_main(own) for piece in theirs]

    def load_state_dict(self, state: list[tuple[int, int, Values]]) -> None:
        self._left = {range(start, stop): values for start, stop, values in state}

    def _of(self, slots: range) -> Values:
        if not slots or slots in self._found:
            return self._found.get(slots, {})
        pieces = []
        for theirs, values in sorted(self._found.items(), key=lambda item: item[0].start):
            rows = range(max(slots.start, theirs.start) - theirs.start, min(slots.stop, theirs.stop) - theirs.start)
            if rows:
                pieces.append(tree_map(lambda value, rows=rows: value[rows.start : rows.stop], values))
        try:
            return tree_map(lambda *parts: torch.cat(parts), *pieces) if pieces else {}
        except (ValueError, RuntimeError) as error:
            raise InputError(
                'batch["carry"] has other names or shapes in one micro-batch than in the next, so its rows cannot be '
                f"dealt anew; resume with the same workers and micro-batches ({error})"
            ) from None


def left_in(batch: dict[str, Any], given: Values) -> Values:
    """The carry after a call. The task may have filled the `given` dict, popped it, or put another in its place."""
    carry = batch.get("carry", given)
    if not isinstance(carry, Mapping):
        raise InputError(
            f'batch["carry"] was replaced by a {type(carry).__name__}, but must stay a dict; write '
            'batch["carry"]["state"] = ...'
        )
    return {name: value for name, value in carry.items() if value is not None}


def _cleared(value: Tensor, begins: Tensor) -> Tensor:
    """A copy, zero in rows that begin a record, and in rows with a NaN, which would spoil every step to its end."""
    value = value.to(begins.device)
    clear = begins | value.isnan().reshape(len(value), -1).any(1) if value.numel() else begins
    return value.masked_fill(clear.view(-1, *[1] * (value.ndim - 1)), 0)


def _identity(value: Any) -> list[tuple[int, int]]:
    """Changes if a tensor is replaced or written to."""
    return [(id(leaf), getattr(leaf, "_version", 0)) for leaf in tree_leaves(value)]


def checked(name: str, value: Any, rows: int) -> Any:
    """A detached copy of one of a carry's values."""
    for leaf in tree_leaves(value):
        if not isinstance(leaf, Tensor):
            raise InputError(f'batch["carry"][{name!r}] must hold tensors, rows first, not a {type(leaf).__name__}')
        if leaf.shape[:1] != (rows,):
            raise InputError(
                f'batch["carry"][{name!r}] has shape {tuple(leaf.shape)}, but its first axis must be the {rows} rows '
                "of the batch; an RNN's state has layers first, so store state.transpose(0, 1)"
            )
    copy = tree_map(lambda leaf: leaf.detach().clone(memory_format=torch.contiguous_format), value)
    try:
        encode(copy)  # now, and not at the first checkpoint
    except InputError:
        raise InputError(
            f'batch["carry"][{name!r}] is a {type(value).__name__}, which a checkpoint cannot hold as it is; keep its '
            "tensors in plain tuples, lists and dicts"
        ) from None
    return copy
