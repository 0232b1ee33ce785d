"""Which epochs' weights a run keeps."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.config.criterion import Criterion
from raytrain.config.train import CheckpointConfig
from raytrain.nbest.ranking import History, is_due, is_reported, rank
from raytrain.store import atomic
from raytrain.store.folder import RunFolder
from raytrain.store.history import is_start_of
from raytrain.store.names import LATEST, STEP_MEAN, best_file, epoch_file, epoch_of, epochs_with, is_weights_file


def retain(folder: RunFolder, history: History, criteria: Sequence[Criterion], config: CheckpointConfig) -> None:
    """Make the epoch files and their links agree with `history`, which must be a committed checkpoint's.

    Call it after each commit that ends an epoch, and on a resume: it finishes what a kill cut short, deletes epochs
    that were never committed, and after a fall back to an earlier checkpoint brings back what was pruned since.
    """
    saved = [line for line in history if line.get("saved", True)]
    ranked = {criterion: rank(saved, criterion) for criterion in criteria}
    with atomic.storage_errors(folder.root, "prune"):
        found = folder.root.names()
        present = {name for name in found if epoch_of(name) is not None}
        kept = _kept(saved, ranked, config, present)
        present |= {name for name in kept - present if folder.checkpoints.bring_back(folder.root / name)}

        # Links move before their old targets go, so that none ever dangles.
        latest = saved[-1]["epoch"] if saved else 0
        links = {best_file(each): epoch_file(epochs[0], each.variant) for each, epochs in ranked.items() if epochs}
        for name, target in {LATEST: epoch_file(latest), **links}.items():
            if target in present:
                folder.link(target, name)

        if pruned := sorted(present - kept):
            before = {each: [epoch for epoch in epochs if epoch != latest] for each, epochs in ranked.items()}
            kept_before = _kept(saved[:-1], before, config, present)
            for name in pruned:
                (folder.checkpoints.set_aside if name in kept_before else atomic.remove)(folder.root / name)
        for name in filter(is_weights_file, set(found) - present):
            # A link dangles if its epoch was deleted by hand, or if its criterion is no longer the run's.
            if folder.root.is_local and not (folder.root / name).exists():
                atomic.remove(folder.root / name)
        atomic.remove_abandoned(folder.root)


class Retention:
    """`retain`, for a run that calls it after every epoch. Each line is scored once, and only the best are ranked."""

    def __init__(self, folder: RunFolder, criteria: Sequence[Criterion], config: CheckpointConfig) -> None:
        self._folder, self._criteria, self._config = folder, criteria, config
        self._seen: list[Mapping[str, Any]] = []
        self._shortlist: list[Mapping[str, Any]] = []

    def __call__(self, history: History) -> None:
        if not is_start_of(self._seen, history):  # a hook has rewritten earlier epochs
            self._seen, self._shortlist = [], []
        # The last line is not settled: it may yet be marked as saved.
        new = list(history[len(self._seen) : -1])
        self._seen += copy.deepcopy(new)
        self._shortlist = self._still_matter(self._shortlist + self._seen[len(self._seen) - len(new) :])
        retain(self._folder, [*self._shortlist, *history[-1:]], self._criteria, self._config)

    def _still_matter(self, lines: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Also for the checkpoint before, whose epochs are kept to fall back on."""
        ranked = [rank(lines, criterion) for criterion in self._criteria]
        if self._config.keep == "all" or not all(ranked):
            return lines
        latest = [line["epoch"] for line in lines if line.get("saved", True)][-2:]
        epochs = {*latest, *(epoch for each in ranked for epoch in each[: max(self._config.nbest) + 1])}
        return [line for line in lines if line["epoch"] in epochs]


def kept_files(history: History, criteria: Sequence[Criterion], config: CheckpointConfig) -> set[str]:
    """Each criterion's best max(n), and the latest epoch."""
    return _kept(history, {criterion: rank(history, criterion) for criterion in criteria}, config, set())


def _kept(
    history: History, ranked: Mapping[Criterion, list[int]], config: CheckpointConfig, present: set[str]
) -> set[str]:
    """Variants that no criterion names are found in `present`."""
    saved = [line["epoch"] for line in history if line.get("saved", True)]
    # A criterion that has not shown up may be misspelt, and then the user will want to rank by another.
    in_doubt = any(
        not epochs and is_due(history, each) and not is_reported(history, each) for each, epochs in ranked.items()
    )
    whole = set(saved if config.keep == "all" or in_doubt else saved[-1:])
    kept = {epoch_file(epoch) for epoch in whole}
    kept |= {name for name in present - kept if epoch_of(name) in whole}
    for criterion, epochs in ranked.items():
        kept |= {epoch_file(epoch, criterion.variant) for epoch in epochs[: max(config.nbest)]}
    if epochs_with(STEP_MEAN, present):  # the mean over an epoch's steps needs the running means on both its sides
        every = config.every_epochs
        sides = {side for epoch in epochs_with("", kept) for side in (epoch, (epoch - 1) // every * every)}
        kept |= {epoch_file(epoch, STEP_MEAN) for epoch in sides if epoch}
    return kept
