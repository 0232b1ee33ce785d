"""A trial's averages and their scores, and the greedy soup across trials."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from raytrain.cluster.session import Cluster
from raytrain.config import Config, Criterion
from raytrain.data.index.cache import cache_folder
from raytrain.data.split import load_data
from raytrain.data.statistics import restore_statistics
from raytrain.display import Line, Show, show_nothing
from raytrain.driver.evaluate import trained_on
from raytrain.driver.fit import Trainer
from raytrain.errors import InputError
from raytrain.loop.evaluator import score
from raytrain.loop.job import Job
from raytrain.nbest.mean import means
from raytrain.nbest.ranking import is_better
from raytrain.store import atomic
from raytrain.store.folder import RunFolder
from raytrain.store.weights import load_weights, save_weights
from raytrain.task import build_task
from raytrain.tune.base import Base, Params
from raytrain.tune.folder import SCRATCH, soup_file
from raytrain.tune.results import TrialResult, ranked

State = Mapping[str, Any]
_HERE = {"cluster.workers": 0, "cluster.device": "cpu"}


def average_trial(base: Base, trial: TrialResult, params: Params, on_cpu: bool) -> TrialResult:
    """Average the trial's n best under every criterion, and score the averages.

    With `on_cpu` this process scores them, since other trials hold the cluster. An accelerator is only used through
    workers, for which Ray reserves it.
    """
    config = base.trial(trial.trial, params)
    folder, scoring = RunFolder(config.output), config.override(_HERE) if on_cpu else _on_workers(config)
    try:
        result = Trainer(scoring, base.hooks, accept_changes=True, show=show_nothing).finish()
    finally:
        folder.write_config(config.to_dict())
    if trial.status == "failed":
        folder.write_result({**(folder.read_result() or {}), "status": "failed", "error": trial.error})
    return trial.with_history(result.history, base.by).with_averages(result.averages, base.by)


def _on_workers(config: Config) -> Config:
    return config.override({"cluster.workers": config.cluster.workers or 1})


def make_soup(base: Base, trials: Sequence[TrialResult], params: Params, on_cpu: bool, show: Show) -> dict[str, Any]:
    """result.json's `soup`. `params` are the winner's, whose model, validation set and workers score every mixture."""
    scored = [trial for trial in ranked(trials, base.by) if trial.score is not None]
    config = base.trial(scored[0].trial, params)
    if config.cluster.workers == 0:
        config = config.override(_HERE) if on_cpu else _on_workers(config)
    task, candidate = build_task(config), base.root / SCRATCH / "soup.pth"
    restore_statistics(task, config.data.statistics, RunFolder(config.output).root)
    job = Job(config, task, (), load_data(config, task, cache=cache_folder(config.data.cache), train=False))
    work = partial(score, files=[candidate], trained_on=trained_on(RunFolder(config.output)))

    def score_of(state: State) -> float | None:
        save_weights(candidate, state)
        return (cluster.run(work, job) or [{}])[0].get(base.by.stat)

    with Cluster(config.cluster, config.output, show) as cluster:
        cluster.callback(atomic.remove, candidate)
        states = {trial.trial: load_weights(base.root / str(trial.weights)) for trial in scored}
        taken, soup, value = greedy_soup(states, score_of, base.by)
    if value is None:
        show(Line(f"a soup cannot be scored on {base.by.name}, so it holds the winner alone", warning=True))
    save_weights(base.root / soup_file(base), soup)
    return {"trials": taken, "score": value, "weights": soup_file(base)}


def greedy_soup(
    states: Mapping[str, State], score: Callable[[State], float | None], by: Criterion
) -> tuple[list[str], State, float | None]:
    """Go through `states`, best first, and keep each that makes the mean better. Another model's is passed over."""
    taken, *others = ([name] for name in states)
    soup = states[taken[0]]
    best = score(soup)
    for other in others if best is not None else ():
        try:
            mean = means({name: states[name] for name in taken + other}, [taken + other])[0]
        except InputError:
            continue
        if best is not None and is_better(value := score(mean), best, by):
            taken, soup, best = taken + other, mean, value
    return taken, soup, best
