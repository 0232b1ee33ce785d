"""What `raytrain average` does with a stored run's task and data: the search, and measuring BatchNorm again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from raytrain.cluster.session import Cluster
from raytrain.config import Config, Criterion
from raytrain.config.values import Overrides
from raytrain.display import Show
from raytrain.driver.evaluate import load_run, on_this_machine, stored_data, trained_on, with_reachable_cache
from raytrain.driver.search import refresh_batchnorm, search_criteria, search_run
from raytrain.errors import InputError
from raytrain.loop.job import Job
from raytrain.nbest.averages import State
from raytrain.nbest.ranking import Choice
from raytrain.store.folder import RunFolder
from raytrain.task import Task

TaskLike = type[Task] | str | None


def search_stored(
    folder: RunFolder,
    criteria: Sequence[Criterion],
    file_for: Callable[[Criterion], str],
    overrides: Overrides,
    task: TaskLike,
    show: Show,
) -> list[str]:
    """Returns the paths of the weights. It holds the lock, since a run that trained would prune what it tries."""
    config, own_task, _ = load_run(str(folder.root), task, overrides=overrides)
    criteria = search_criteria(config, criteria or config.criteria)
    with folder.lock(), _on_workers(folder, config, own_task, show) as (job, cluster):
        files = {by: file_for(by) for by in criteria}
        entries = search_run(job, cluster, folder.read_history(), files, trained_on(folder), show)
    if not entries:
        raise InputError(
            f"{folder.root} cannot be searched by {' or '.join(map(str, criteria))}; try another with --by"
        )
    return [str(folder.root / entry["path"]) for entry in entries.values()]


def refresh_stored(
    folder: RunFolder,
    choices: Sequence[Choice],
    states: Sequence[State],
    overrides: Overrides,
    task: TaskLike,
    show: Show,
) -> Sequence[State]:
    config, own_task, _ = load_run(str(folder.root), task, overrides=overrides)
    with _on_workers(folder, config, own_task, show) as (job, cluster):
        return refresh_batchnorm(job, cluster, trained_on(folder), show, choices, states)


@contextmanager
def _on_workers(folder: RunFolder, config: Config, task: Task, show: Show) -> Iterator[tuple[Job, Cluster]]:
    config = config.override({"output": str(folder.root)})  # the run may have moved
    if Cluster(config.cluster, config.output).embedded:
        config = on_this_machine(config)
    with Cluster(config.cluster, config.output, show) as cluster:
        config = with_reachable_cache(config, cluster, folder)
        yield Job(config, task, (), stored_data(config, task, bool(config.checkpoint.refresh_batchnorm), show)), cluster
