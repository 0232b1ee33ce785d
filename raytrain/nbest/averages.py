"""A run's n-best averages, from its epoch files."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrain.config.criterion import Criterion
from raytrain.display import Progress, Show, show_nothing
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.nbest.ranking import Choice, History, choose, is_due, is_reported, no_such_score
from raytrain.store.atomic import storage_errors
from raytrain.store.folder import RunFolder
from raytrain.store.names import average_file, epoch_file

if TYPE_CHECKING:
    import torch

_MAPPED_BYTES = 1 << 20  # a smaller model is not worth a scratch file
_ALIGNMENT = 64


@dataclass(frozen=True)
class Average:
    path: str
    criterion: Criterion
    epochs: list[int]  # best first


class MissingEpochs(InputError):
    """Epoch files that an average needs are gone."""

    def __init__(self, message: str, files: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.files = files


def average_run(
    folder: RunFolder,
    criteria: Sequence[Criterion],
    ns: Iterable[int],
    *,
    history: History | None = None,
    till: int | None = None,
    show: Show = show_nothing,
) -> dict[str, Average]:
    """Write each criterion's averages, by names such as `valid.loss.ave_3best`, and link the largest as `.ave.pth`.

    With `till`, only epochs up to that one take part, and the files' names say so. A criterion whose score was NaN
    throughout gets a warning and no average, so the result may be empty.
    """
    history = folder.read_history() if history is None else history
    history, ns = [line for line in history if till is None or line["epoch"] <= till], list(ns)
    if till is None and all(is_due(history, each) and not is_reported(history, each) for each in criteria):
        raise InputError(
            f"checkpoint.best: no epoch has a score {' or '.join(repr(each.name) for each in criteria)}; "
            f"{no_such_score(history)}. Every epoch was kept: rank them with `raytrain average --by`"
        )
    choices = [choice for criterion in criteria for choice in choose(history, criterion, ns, show)]
    averages, largest = {}, {}
    for choice, state in zip(choices, average_epochs(folder, choices, show), strict=True):
        name = largest[choice.criterion] = average_file(choice.criterion, len(choice.epochs), till)
        folder.save_weights(name, state)
        averages[name.removesuffix(".pth")] = Average(str(folder.root / name), choice.criterion, [*choice.epochs])
    for criterion, name in largest.items():
        folder.link(name, average_file(criterion, till=till))
    return averages


def average_epochs(folder: RunFolder, choices: Sequence[Choice], show: Show = show_nothing) -> list[Mapping[str, Any]]:
    """The mean of each choice. Every file is opened once, and before any sum, so pruning cannot pull one away."""
    from raytrain.store.weights import load_weights

    states, missing = {}, []
    for epoch, variant in sorted({(epoch, choice.criterion.variant) for choice in choices for epoch in choice.epochs}):
        name = epoch_file(epoch, variant)
        try:
            states[name] = load_weights(folder.root / name)
        except InputError:
            if (folder.root / name).exists():
                raise
            missing.append(name)
    groups = [tuple(epoch_file(epoch, choice.criterion.variant) for epoch in choice.epochs) for choice in choices]
    if missing:
        choice = next(choice for choice, group in zip(choices, groups, strict=True) if set(group) & set(missing))
        raise MissingEpochs(
            f"{folder.root} lacks {', '.join(missing)}, needed to average the {len(choice.epochs)} best by "
            f"{choice.criterion}; restore what was deleted, or average fewer epochs with `raytrain average --n`",
            missing,
        )
    return average_states(states, groups, folder.root, show)


def average_states(
    states: Mapping[str, Mapping[str, Any]], groups: Sequence[tuple[str, ...]], scratch: Location, show: Show
) -> list[Mapping[str, Any]]:
    """Like `means`, with one mean on the heap and the others in a nameless file in the folder `scratch`."""
    from raytrain.nbest.mean import is_dense_real, means

    distinct = list(dict.fromkeys(groups))
    scratch = scratch if scratch.is_local else Location.of(tempfile.gettempdir())
    spaces: dict[int, _Space] = {}

    def allocate(mean: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        if mean not in spaces:
            dense = filter(is_dense_real, states[distinct[mean][0]].values())
            size = sum(tensor.nbytes + _ALIGNMENT for tensor in dense)
            spaces[mean] = _Space(_in_file(scratch, size) if mean > 0 and size >= _MAPPED_BYTES else _on_heap(size))
        return spaces[mean].take(count, dtype)

    results = means(states, distinct, allocate, lambda done, total: show(Progress("averaging", done, total)))
    return [results[distinct.index(group)] for group in groups]


def _on_heap(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # where there are huge pages, filling it takes few page faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _in_file(folder: Location, size: int) -> mmap.mmap:
    """Memory that the system may write out to a file, which is gone when the last tensor in it is."""
    with storage_errors(folder, "average in"), tempfile.TemporaryFile(dir=folder.path) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk must show now: under a mapping it kills the process
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


class _Space:
    """Hands out one mean's tensors, end to end."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self._used = memory, 0

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        import torch

        if count == 0:
            return torch.empty(0, dtype=dtype)
        tensor = torch.frombuffer(self._memory, dtype=dtype, count=count, offset=self._used)
        self._used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return tensor
