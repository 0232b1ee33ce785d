"""The arithmetic of averaging: several means of the same state dicts, in one pass over them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raytrain.errors import InputError
from raytrain.store.snapshot import view_of

State = Mapping[str, Any]
Allocate = Callable[[int, int, torch.dtype], torch.Tensor]  # (which mean, how many numbers, of which type)

SLICE = 1 << 16  # numbers at a time, so that the sums stay in the processor's cache
_NAMED = 5


def on_heap(mean: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype)


def means(
    states: Mapping[str, State],
    groups: Sequence[Sequence[str]],
    allocate: Allocate = on_heap,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> list[OrderedDict[str, Any]]:
    """The mean of each group of `states`, whose names are used in errors. A group lists its best state first.

    Real and complex tensors are summed in double precision, in the order of `states`, and keep the best state's type.
    BatchNorm's counters are summed. Everything else is the best state's. Tensors tied in all of a group stay tied.
    """
    for group in groups:
        for name in group[1:]:
            _check_alike(group[0], states[group[0]], name, states[name])
    results: list[OrderedDict[str, Any]] = [OrderedDict.fromkeys(states[group[0]]) for group in groups]
    tied: dict[Hashable, torch.Tensor] = {}
    scratch = torch.empty(len(groups) + 1, SLICE, dtype=torch.complex128)  # once: many would fragment the heap
    keys = list(dict.fromkeys(key for result in results for key in result))
    for done, key in enumerate(keys):
        advance(done, len(keys))
        pending: dict[Hashable, dict[int, Sequence[str]]] = {}
        for index, (group, result) in enumerate(zip(groups, results, strict=True)):
            if key not in result:
                continue
            values = [states[name][key] for name in group]
            if not is_dense_real(values[0]):
                result[key] = _other(key, values)
                continue
            best, views = values[0], (index, *map(view_of, values))
            if views not in tied:
                tied[views] = _like(best, allocate(index, best.numel(), best.dtype))
                pending.setdefault((best.shape, tuple(_axes(best)), best.is_complex()), {})[index] = group
            result[key] = tied[views]
        for alike in pending.values():
            inputs = {name: state[key] for name, state in states.items() if any(name in g for g in alike.values())}
            with np.errstate(all="ignore"):  # masks hold infinities
                _average_into([results[index][key] for index in alike], list(alike.values()), inputs, scratch)
    advance(len(keys), len(keys))
    for group, result in zip(groups, results, strict=True):
        if hasattr(states[group[0]], "_metadata"):
            vars(result)["_metadata"] = vars(states[group[0]])["_metadata"]
    return results


def _average_into(
    outs: list[torch.Tensor], groups: list[Sequence[str]], inputs: dict[str, torch.Tensor], scratch: torch.Tensor
) -> None:
    """`scratch` has a row for each group's sum, and a last one for an input's slice."""
    axes = _axes(outs[0])  # walking in the order of memory, a channels-last weight needs no copy either
    targets = [out.permute(axes).view(-1) for out in outs]
    size = targets[0].numel()
    scratch = scratch.view(_double(outs[0]))
    readers = [_slices(tensor.detach().permute(axes).reshape(-1), scratch[-1]) for tensor in inputs.values()]
    users = [[index for index, group in enumerate(groups) for member in group if member == name] for name in inputs]
    for start in range(0, size, SLICE):
        count = min(SLICE, size - start)
        sums = list(scratch.numpy()[: len(groups), :count])
        begun = [False] * len(groups)
        for reader, indices in zip(readers, users, strict=True):
            part = next(reader)
            for index in indices:
                if begun[index]:
                    sums[index] += part
                else:  # rather than adding to zeros, which would lose the sign of -0.0
                    sums[index][:], begun[index] = part, True
        for index, (target, group) in enumerate(zip(targets, groups, strict=True)):
            numbers = sums[index].view(np.float64)
            numbers /= len(group)
            if _suits_numpy(target):
                target.numpy()[start : start + count] = sums[index]
            else:
                target[start : start + count] = scratch[index, :count]


def _slices(flat: torch.Tensor, wide: torch.Tensor) -> Iterator[np.ndarray]:
    starts = range(0, len(flat), SLICE)
    if _suits_numpy(flat):
        array = flat.numpy(force=True)
        return (array[start : start + SLICE] for start in starts)
    parts = (flat[start : start + SLICE] for start in starts)
    return (wide[: len(part)].copy_(part).numpy() for part in parts)


def _suits_numpy(tensor: torch.Tensor) -> bool:
    """NumPy widens as it adds, which is faster than torch; but it lacks the small types, or converts them slowly."""
    return tensor.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _other(key: str, values: list[Any]) -> Any:
    best = values[0]
    if _kind(best) in ("real", "complex"):  # and so sparse
        total = sum((value.to(_double(best)) for value in values[1:]), best.to(_double(best)))
        return (total / len(values)).to(best.dtype)
    if _kind(best) == "integer" and key.rpartition(".")[2] == "num_batches_tracked":
        return sum(values[1:], best.clone()).to(best.dtype)
    return best


def _check_alike(first_name: str, first: State, name: str, state: State) -> None:
    faults = [f"'{key}' is only in {first_name}" for key in first if key not in state]
    faults += [f"'{key}' is only in {name}" for key in state if key not in first]
    for key in first:
        if key in state and (ours := _form(first[key])) != (theirs := _form(state[key])):
            faults.append(f"'{key}' is {ours} in the first and {theirs} in the second")
    if faults:
        more = f"; and {len(faults) - _NAMED} more" if len(faults) > _NAMED else ""
        raise InputError(
            f"{first_name} and {name} are not weights of the same model: {'; '.join(faults[:_NAMED])}{more}"
        )


def _form(value: Any) -> str:
    if not torch.is_tensor(value):
        return "no tensor"
    return f"{'' if value.layout == torch.strided else 'sparse '}{_kind(value)} of shape {tuple(value.shape)}"


def _kind(value: Any) -> str:
    if not torch.is_tensor(value):
        return "object"
    return "complex" if value.is_complex() else "real" if value.is_floating_point() else "integer"


def is_dense_real(value: Any) -> bool:
    return _kind(value) in ("real", "complex") and value.layout == torch.strided


def _double(tensor: torch.Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def _axes(tensor: torch.Tensor) -> list[int]:
    """From the outermost in memory to the innermost."""
    axes = list(range(tensor.dim()))
    return axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -tensor.stride()[axis])


def _like(tensor: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    axes = _axes(tensor)
    return flat.view([tensor.shape[axis] for axis in axes]).permute([axes.index(axis) for axis in range(len(axes))])
