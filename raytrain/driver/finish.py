"""The end of a run: the driver averages the n best epochs, and the workers score each average and search for more."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from raytrain.cluster.session import Cluster
from raytrain.config import Config, Criterion
from raytrain.display import Line, Show
from raytrain.driver.search import refresh_batchnorm, search_criteria, search_run
from raytrain.errors import RunError
from raytrain.files import Location
from raytrain.loop.evaluator import score
from raytrain.loop.job import Job
from raytrain.nbest.averages import Average, average_epochs, average_run
from raytrain.nbest.ranking import Choice, History, is_reported
from raytrain.nbest.retention import retain
from raytrain.store.checkpoints import Checkpoint
from raytrain.store.folder import RunFolder
from raytrain.store.names import average_file, best_file, epoch_file, search_file

_Weights = tuple[str, tuple[int, ...]]


def average_and_score(job: Job, checkpoint: Checkpoint, cluster: Cluster, show: Show) -> dict[str, Any]:
    """The `weights` and `averages` of result.json, and the settings that they were made under."""
    config, folder = job.config, RunFolder(job.config.output)
    history = checkpoint.load(lazy=True)["history"]
    if not history:
        raise RunError(f"{folder.root} ended before its first epoch did, so there is nothing to average")
    folder.write_history(history)
    retain(folder, history, config.criteria, config.checkpoint)
    trained_on = checkpoint.about["workers"]
    refresh = partial(refresh_batchnorm, job, cluster, trained_on, show)
    averages = average_run(
        folder, config.criteria, config.checkpoint.nbest, history=history, show=show, refresh=refresh
    )
    averages = averages or _last_epoch(folder, history, config.criteria, show)

    # Weights are named by their variant and epochs, so that criteria that agree are scored once.
    files: dict[_Weights, str] = {}
    scores: dict[_Weights, dict[str, float]] = {}
    for average in averages.values():
        variant, best = average.criterion.variant, average.epochs[0]
        files[variant, tuple(average.epochs)] = average.path
        files[variant, (best,)] = str(folder.root / epoch_file(best, variant))
        line = next(line for line in history if line["epoch"] == best)
        if (validated := line.get(f"valid_{variant}" if variant else "valid")) and line.get("predicted", True):
            scores[variant, (best,)] = validated
    unscored = {weights: Location.of(path) for weights, path in files.items() if weights not in scores}
    if unscored and job.data.valid_phases():
        work = partial(score, files=list(unscored.values()), trained_on=trained_on)
        scores |= zip(unscored, cluster.run(work, job) or (), strict=True)
    entries = {name: _entry(name, average, scores) for name, average in averages.items()}
    if config.checkpoint.search:
        wanted = {by: search_file(by) for by in search_criteria(config, config.criteria)}
        entries |= search_run(job, cluster, history, wanted, trained_on, show)
    first = next(iter(averages.values())).criterion
    searched = search_file(first).removesuffix(".pth") in entries
    weights = search_file(first) if searched else average_file(first)
    return {"weights": weights, "averages": entries, **averaging_settings(config)}


def averaging_settings(config: Config) -> dict[str, Any]:
    """For result.json: the keys that a finished run may change, to have its averages made anew."""
    keys: Any = {"search": {"evaluations", "report_on", "resamples"}, "refresh_batchnorm": True}
    return config.checkpoint.model_dump(include=keys)


def _last_epoch(folder: RunFolder, history: History, criteria: list[Criterion], show: Show) -> dict[str, Average]:
    """Stands in for the average where no epoch ranks: one validation record can make every epoch's score infinite."""
    criterion = next((each for each in criteria if is_reported(history, each)), criteria[0])
    last = max(line["epoch"] for line in history if line.get("saved", True))
    (state,) = average_epochs(folder, [Choice(criterion, (last,))], show)
    problem = f"no epoch has a finite {criterion.name}"
    if any(torch.is_tensor(value) and value.isnan().any() for value in state.values()):
        raise RunError(f"{problem}, and the last epoch's weights hold NaN, so there is nothing to average")
    name = average_file(criterion, 1)
    folder.save_weights(name, state)
    for link in (average_file(criterion), best_file(criterion)):
        folder.link(name, link)
    show(Line(f"{problem}, so {average_file(criterion)} holds the last epoch, {last}", warning=True))
    return {name.removesuffix(".pth"): Average(str(folder.root / name), criterion, [last])}


def _entry(name: str, average: Average, scores: Mapping[_Weights, dict[str, float]]) -> dict[str, Any]:
    variant, best = average.criterion.variant, average.epochs[0]
    return {
        "path": f"{name}.pth",
        "criterion": str(average.criterion),
        "epochs": average.epochs,
        "scores": scores.get((variant, tuple(average.epochs)), {}),
        "best_epoch": best,
        "best_scores": scores.get((variant, (best,)), {}),
    }
