"""`raytrain evaluate`, and finding a stored run's config, weights and data."""

import os
from functools import partial
from typing import Any

from raytrain.cluster.resources.devices import local_device
from raytrain.cluster.session import Cluster
from raytrain.config import Config
from raytrain.config.values import Overrides, parse_overrides
from raytrain.data.index.cache import cache_folder
from raytrain.data.split import Data, load_data
from raytrain.data.statistics import restore_statistics
from raytrain.display import Show, show_nothing
from raytrain.driver.other_data import load_fitting, warn_of_other_rates, with_data
from raytrain.driver.raw_manifests import as_it_began
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.loop.evaluator import score
from raytrain.loop.job import Job
from raytrain.store.folder import WHICH_FOLDER, RunFolder
from raytrain.store.names import average_file, best_file
from raytrain.task import Task, build_task

Where = str | os.PathLike[str]


def evaluate(
    run: Where,
    weights: Where | None = None,
    data: Any = None,
    *,
    overrides: Overrides = (),
    task: type[Task] | str | None = None,
    show: Show = show_nothing,
) -> dict[str, float]:
    """Score `weights` (default: those that the run ended with) on `data` (default: the run's validation set).

    `data` is read with the options of the run's own source, such as `rename`. `overrides` change the run's config, as
    `-o` does; with `cluster.workers` among them, Ray's workers score and not this process. `task` is needed only where
    config.yaml cannot lead to the class: it has moved, or is defined in a notebook.

    >>> evaluate("exp/digits", data="new_recordings")
    {'loss': 0.05, 'acc': 0.98}
    """
    overrides = parse_overrides(Config, overrides)
    config, own_task, folder = load_run(run, task, data, overrides)
    if not config.data.valid:
        raise InputError(f"{folder.root} has no validation set; name one with --data")
    work = partial(score, files=[find_weights(folder, config, weights)], trained_on=trained_on(folder))
    if "cluster.workers" not in overrides:
        config = on_this_machine(config.override({"cluster.workers": 0}))
    with Cluster(config.cluster, str(folder.root), show) as cluster:
        config = with_reachable_cache(config, cluster, folder)
        load = partial(stored_data, task=own_task, training=False, show=show)
        config, loaded = (config, load(config)) if data is None else load_fitting(config, load, show)
        warn_of_other_rates(folder, loaded, show)
        (scores,) = cluster.run(work, Job(config, own_task, (), loaded)) or []
    return scores


def with_reachable_cache(config: Config, cluster: Cluster, folder: RunFolder) -> Config:
    """Workers on other machines find the index only in the run folder."""
    if config.cluster.workers != 0 and not config.data.cache and cluster.spans_machines():
        return config.override({"data.cache": str(folder.root / "cache")})
    return config


def trained_on(folder: RunFolder) -> int:
    """How many workers the run had last."""
    return (folder.read_result() or {}).get("workers") or 1


def load_run(
    run: Where, task: type[Task] | str | None = None, data: Any = None, overrides: Overrides = ()
) -> tuple[Config, Task, RunFolder]:
    """A stored run, with `data` in place of its validation set and then with `overrides`."""
    folder = RunFolder(run)
    if not folder.root.exists():
        raise InputError(f"run '{folder.root.name}' not found (looked in {folder.root.parent})")
    if folder.root.name.endswith((".pth", ".safetensors")) and not folder.root.is_dir():
        raise InputError(f"{folder.root} is not a run; give the run's folder, and this file with --weights")
    if not folder.root.is_dir():
        raise InputError(f"{folder.root} is a file, not a run; {WHICH_FOLDER}")
    stored = folder.read_config()  # refuses a folder that is not a run
    result = folder.read_result() or {}
    if "trials" in result and not result.get("weights"):
        raise InputError(f"{folder.root} is a sweep that has no winner yet; name the folder of one of its trials")
    name = "best.yaml" if "trials" in result else "config.yaml"  # a sweep stands for its winner
    config = Config.load(str(folder.root / name), {"task": task} if task else {})
    config = as_it_began(config, stored)
    config = (config if data is None else with_data(config, data)).override(overrides)
    own_task = build_task(config)
    restore_statistics(own_task, config.data.statistics, folder.root)
    return config, own_task, folder


def find_weights(folder: RunFolder, config: Config, weights: Where | None) -> Location:
    """A path as given, else that name in the run folder; by default the first criterion's average."""
    if weights is not None:
        inside = folder.root / os.fspath(weights)
        return inside if inside.exists() and not Location.of(weights).exists() else Location.of(weights)
    default = folder.root / ((folder.read_result() or {}).get("weights") or average_file(config.criteria[0]))
    if default.exists():
        return default
    if folder.read_history():
        raise InputError(
            f"{folder.root} has no {default.name} yet; make it with `raytrain average`, or choose other weights, such "
            f"as --weights {best_file(config.criteria[0])}"
        )
    if folder.is_run():
        raise InputError(f"{folder.root} has not finished an epoch yet; train it first")
    if folder.read_result():
        raise InputError(f"{default} not found; choose other weights with --weights")
    raise InputError(f"{folder.root} is not a run; {WHICH_FOLDER}, {config.output}")


def stored_data(config: Config, task: Task, training: bool, show: Show) -> Data:
    """The data that a run's config.yaml names. Of a table in memory it holds only a description."""
    sources = config.data.train if training else config.data.valid
    if any(str(source.path).endswith("given in Python>") for source in sources):
        which = "training" if training else "validation"
        raise InputError(f"the run's {which} set was given in Python, and cannot be read again; name one with --data")
    return load_data(config, task, cache=cache_folder(config.data.cache), show=show, train=training)


def on_this_machine(config: Config) -> Config:
    """A config for a cluster's GPUs is often checked, or its model scored, on a machine that lacks them."""
    try:
        local_device(config.cluster)
    except InputError:
        return config.override({"cluster.device": "auto"})
    return config
