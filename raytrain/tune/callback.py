"""The Tune callback that averages each trial's n best on the driver."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from raytrain.cluster.internals.tune import saved_result
from raytrain.cluster.resources.nodes import Nodes
from raytrain.config import Config
from raytrain.display import Show, show_nothing
from raytrain.driver.fit import ConfigLike
from raytrain.errors import InputError
from raytrain.store import atomic
from raytrain.tune.base import Base, Params
from raytrain.tune.display import SweepDisplay
from raytrain.tune.folder import SCRATCH, TUNER, SweepFolder
from raytrain.tune.resources import with_shared_cache
from raytrain.tune.results import SweepResult
from raytrain.tune.tracker import Tracker
from raytrain.tune.trial.stepping import read_failure

LOST = "its process was lost, to a kill, a crash or a node that went away"
_RECENT_SNAPSHOTS = 2  # PBT may name a trial's last snapshot while the next is being taken


def on_cpu(base: Base, params: Params) -> bool:
    return Nodes.now().needs(base.changed(params).cluster).device == "cpu"


class NBestCallback(tune.Callback):
    """A Tune callback that averages and scores the n best epochs of each trial of `trainable(config)`.

    It does so under every criterion, for stopped and restored trials too. At the end it writes the winner's weights
    and config, and result.json.

    It finds the config in the trainable; one that is given here only says whether to make a `sweep.soup`. After
    `fit()`, `result` has the winner and the leaderboard, or is None if no trial gave a model.
    """

    def __init__(self, config: ConfigLike | None = None, *, show: Show = show_nothing) -> None:
        self.result: SweepResult | None = None
        self._soup, self._show = config is not None and Base(Config.of(config)).sweep.soup, show
        self._tracker: Tracker | None = None
        self._stack = ExitStack()
        self._snapshots: dict[str, list[str]] = defaultdict(list)

    def __getstate__(self) -> dict[str, Any]:
        """A Tuner pickles its callbacks. The folders hold all that a restored one needs."""
        return {**vars(self), "_tracker": None, "_stack": ExitStack()}

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._open(trial).start(str(trial), trial.config)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **info: Any) -> None:
        tracker = self._open(trial)
        tracker.epoch(str(trial), result["epoch"], result[tracker.base.by.name], result["warnings"].splitlines())

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Delete the snapshots that no trial can be asked to go on from any more."""
        own = self._snapshots[str(trial)]
        if (latest := saved_result(trial).get("snapshot")) and latest not in own:
            own.append(latest)
        needed = {saved_result(each).get("snapshot") for each in trials if not each.is_finished()}
        for snapshot in [each for each in own[:-_RECENT_SNAPSHOTS] if each not in needed]:
            own.remove(snapshot)
            atomic.remove(self._open(trial).base.root / snapshot)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._known(trial).end(str(trial), "finished" if trial.last_result.get("finished") else "stopped")

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        tracker = self._known(trial)
        failure = read_failure(tracker.run_folder(str(trial)))
        tracker.end(str(trial), "failed", failure.text if failure else LOST)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        for trial in trials if self._tracker else ():
            if trial.status in (Trial.PAUSED, Trial.PENDING):
                self._open(trial).wait(str(trial))

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        if not trials:
            return
        tracker = self._open(trials[0])
        with self._stack:
            self._stack.callback(setattr, self, "_tracker", None)
            for trial in trials:  # a restored experiment's, and those that a Stopper or an interruption ended
                known = tracker.get(str(trial))
                if trial.is_finished() and not (known and known.ended):
                    ending = self.on_trial_error if trial.status == Trial.ERROR else self.on_trial_complete
                    ending(0, trials, trial)
            self.result = tracker.folder.result() if tracker.conclude() else None
            if all(trial.last_result.get("done") or trial.status == Trial.ERROR for trial in trials):
                atomic.remove(tracker.base.root / SCRATCH)  # nothing is left for `Tuner.restore`

    def _known(self, trial: Trial) -> Tracker:
        tracker = self._open(trial)
        if tracker.get(str(trial)) is None:
            tracker.start(str(trial), trial.config)
        return tracker

    def _open(self, trial: Trial) -> Tracker:
        if self._tracker is None:
            trainable = trial.get_trainable_cls()
            if not hasattr(trainable, "parcel"):
                raise InputError("NBestCallback is for the trials of raytrain.tune.trainable(config)")
            base = with_shared_cache(trainable.base())
            if self._soup:
                base = replace(base, config=base.config.override({"sweep.soup": True}))
            folder = SweepFolder(base, TUNER)
            self._stack.enter_context(folder.lock())
            folder.write_config()
            self._tracker = Tracker(folder, SweepDisplay(base.by, self._show), partial(on_cpu, base))
        return self._tracker
