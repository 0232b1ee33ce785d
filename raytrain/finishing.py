"""The end of a run, on the driver: average the n best epochs, and score each average beside the best epoch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from raytrain.config import Config, Criterion
from raytrain.display import Show
from raytrain.errors import RunError
from raytrain.evaluation import Scorer
from raytrain.files import Location
from raytrain.nbest.averages import average_run
from raytrain.nbest.retention import retain
from raytrain.store.names import average_file, epoch_file
from raytrain.store.weights import load_weights

if TYPE_CHECKING:
    import torch

    from raytrain.data.split import Split
    from raytrain.store.checkpoints import Checkpoint
    from raytrain.store.folder import RunFolder
    from raytrain.task import Task


def average_and_score(
    folder: RunFolder,
    checkpoint: Checkpoint,
    config: Config,
    task: Task,
    valid: Split | None,
    call: Callable[[Callable[[torch.device], Any]], Any],
    show: Show,
) -> dict[str, Any]:
    """The `weights` and `averages` of result.json. `call` runs the scoring where a worker's device is."""
    history = checkpoint.load()["history"]
    if not history:
        raise RunError(f"{folder.root} ended before its first epoch did, so there is nothing to average")
    folder.write_history(history)
    retain(folder, history, config.criteria, config.checkpoint)
    averages = average_run(folder, config.criteria, config.checkpoint.nbest, history=history, show=show)
    if not averages:
        raise RunError(f"no epoch has a finite {config.criteria[0].name}, so there is nothing to average")

    # Weights are named by their variant and epochs, so that criteria that agree are scored once.
    known: dict[tuple[str, tuple[int, ...]], dict[str, float]] = {}
    unknown = {}
    for average in averages.values():
        variant, best = Criterion.parse(average.criterion).variant, average.epochs[0]
        validated = next(line for line in history if line["epoch"] == best).get(f"valid_{variant}".rstrip("_"))
        if validated:
            known[variant, (best,)] = validated
        unknown[variant, tuple(average.epochs)] = average.path
        unknown[variant, (best,)] = str(folder.root / epoch_file(best, variant))
    files = {key: path for key, path in unknown.items() if key not in known}
    if valid is not None and files:
        scores = call(partial(_score, config, task, valid, checkpoint.about["workers"], list(files.values())))
        known |= zip(files, scores, strict=True)

    entries = {}
    for name, average in averages.items():
        variant, best = Criterion.parse(average.criterion).variant, average.epochs[0]
        entries[name] = {
            "path": f"{name}.pth",
            "criterion": average.criterion,
            "epochs": average.epochs,
            "scores": known.get((variant, tuple(average.epochs)), {}),
            "best_epoch": best,
            "best_scores": known.get((variant, (best,)), {}),
        }
    first = Criterion.parse(next(iter(averages.values())).criterion)
    return {"weights": average_file(first), "averages": entries}


def _score(
    config: Config, task: Task, valid: Split, workers: int, paths: Sequence[str], device: torch.device
) -> list[dict[str, float]]:
    scorer = Scorer(config, task, valid, device, workers)
    return [scorer(load_weights(Location.of(path))) for path in paths]
