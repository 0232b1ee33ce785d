"""The driver's side of a run: check, index, train, average, score."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from raytrain.cluster.connect.preflight import check_output
from raytrain.cluster.failures import users_traceback
from raytrain.cluster.session import Cluster
from raytrain.cluster.signals import Signals
from raytrain.config import Config
from raytrain.data.index.cache import cache_folder
from raytrain.data.parallel_map import serial_map
from raytrain.data.split import Data, load_data
from raytrain.data.statistics import resume_statistics, save_statistics
from raytrain.display import Display, Event, Line, Show
from raytrain.driver.finish import average_and_score, averaging_settings
from raytrain.driver.other_data import sample_rates
from raytrain.driver.raw_manifests import as_it_began
from raytrain.driver.result import Result
from raytrain.driver.resume import check_folder, check_from_epoch, check_resume
from raytrain.driver.search import search_criteria
from raytrain.driver.starting_point import starting_point
from raytrain.errors import InputError, Interrupted, RunError
from raytrain.hooks.assembly import assemble_hooks
from raytrain.loop.cursor import Cursor
from raytrain.loop.hook import Hook
from raytrain.loop.job import Job
from raytrain.loop.loop import train
from raytrain.optim.optimizers import check_optimizers
from raytrain.prediction.methods import check_methods
from raytrain.references import reference_to
from raytrain.reporting import report_at_end
from raytrain.store.checkpoints import Checkpoint
from raytrain.store.folder import RunFolder
from raytrain.store.names import CONFIG
from raytrain.store.repair import is_whole
from raytrain.task import build_task

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

# The storage may be what made a run fail, and failing again must not hide the first error.
_STORAGE_ERRORS = (InputError, RunError, OSError)


class Trainer:
    """Trains the run in `config.output`, or goes on with it.

    `overwrite` deletes a run that is there already. `accept_changes` goes on with one whose config or data have
    changed. `from_epoch` first goes back to an epoch that `checkpoint.full_every` kept. `show` takes what would go
    to stderr.

    >>> Trainer(Config.load("digits.yaml"), hooks=[StopWhenGood()]).fit().weights
    '/home/me/exp/digits/valid.loss.ave.pth'
    """

    def __init__(
        self,
        config: ConfigLike,
        hooks: Iterable[Hook] = (),
        *,
        overwrite: bool = False,
        accept_changes: bool = False,
        from_epoch: int | None = None,
        show: Show | None = None,
    ) -> None:
        check_from_epoch(from_epoch, overwrite)
        self.config = Config.of(config)
        self.task = build_task(self.config)
        self.hooks = [hooks] if isinstance(hooks, Hook) else list(hooks)
        self.folder = RunFolder(self.config.output)
        self._overwrite, self._accept_changes, self._show = overwrite, accept_changes, show
        self._from_epoch = from_epoch
        assemble_hooks(self.config, self.hooks)
        if self.config.predict is not None and self.config.data.valid:
            check_methods(self.task)
        check_optimizers(self.config.train, self.task)
        if self.config.checkpoint.search:
            search_criteria(self.config, self.config.criteria)

    def fit(self) -> Result:
        """Train what is left, then average and score. Raises `Interrupted` after saving on SIGINT or SIGTERM."""
        with ExitStack() as stopping, self._open(report=self.config.report) as run:
            if not self._train(run, None, stopping):
                raise run.interruption(signal.SIGTERM)  # no signal came to this process, so one came to a worker
            return self._finish(run)

    def train(self, interrupted: Callable[[], bool] | None = None) -> bool:
        """Train, without averaging, to the end or until `interrupted()` is true. Returns whether it was the end."""
        with ExitStack() as stopping, self._open() as run:
            return self._train(run, interrupted, stopping)

    def finish(self) -> Result:
        """Average and score the epochs that the run has, without training."""
        with self._open() as run:
            return self._finish(run)

    @contextmanager
    def _open(self, report: bool = False) -> Iterator[_OpenRun]:
        config = self.config
        check_output(config.output)
        check_folder(self.folder, config, self._overwrite)
        display = nullcontext(self._show) if self._show else Display()
        with display as show, self.folder.lock(), Cluster(config.cluster, config.output, show) as cluster:
            run = self._admit(cluster, show)
            page = report_at_end(self.folder.root, show) if report else nullcontext()
            with page, self._config_written(run):
                yield run

    def _admit(self, cluster: Cluster, show: Show) -> _OpenRun:
        """Index the data, and decide what becomes of a run that is there. A refusal leaves that run as it was."""
        config, folder = self.config, self.folder
        start = None if self._overwrite else starting_point(folder, self._from_epoch, show)
        if start is not None:
            config = self.config = as_it_began(config, start.config)
        on_ray = config.cluster.workers != 0
        wanted = config.data.cache or (folder.root / "cache" if on_ray and cluster.spans_machines() else None)
        parallel_map = cluster.map if on_ray else serial_map
        resume_statistics(self.task, config.data.statistics, folder.root if start else None)
        data = load_data(config, self.task, cache=cache_folder(wanted), parallel_map=parallel_map, show=show)
        if self._overwrite:  # only now that the new run is known to have its data
            folder.clear()
            self._overwrite = False
        if start is None:
            return _OpenRun(config, folder, cluster, data, show, None, [])
        if not self._accept_changes:
            check_resume(Config.from_dict(start.config), config, start.checkpoint.about, self.task, data)
        run = _OpenRun(config, folder, cluster, data, show, start.take(folder, show), start.damage)
        run.went_back, self._from_epoch = self._from_epoch is not None, None
        if self._accept_changes:
            run.record_progress()  # a finished run's averages are those of its old config
        return run

    @contextmanager
    def _config_written(self, run: _OpenRun) -> Iterator[None]:
        """A failure inside is recorded. If nothing was saved under the new config, the old one is put back."""
        folder, values = self.folder, self.config.to_dict()
        old = folder.read_bytes(CONFIG) if run.checkpoint else None
        if ":" not in str(self.config.task):  # a registered name means nothing to a process that has not imported it
            values["task"] = reference_to(type(self.task))
        folder.write_config(values)
        save_statistics(self.task, folder.root)
        try:
            yield
        except Exception as error:
            with suppress(*_STORAGE_ERRORS):
                if not run.catch_up() and old:
                    folder.write_bytes(CONFIG, old)
            with suppress(*_STORAGE_ERRORS):
                run.record_failure(error)
            raise

    def _train(self, run: _OpenRun, interrupted: Callable[[], bool] | None, stopping: ExitStack) -> bool:
        """After a signal, its handlers pass to `stopping`: a second Ctrl-C exits at once until the run is closed."""
        if run.is_trained and not run.went_back:  # else the hooks have yet to cut their logs back
            return True
        run.announce()
        job = Job(self.config, self.task, assemble_hooks(self.config, self.hooks), run.data)
        with ExitStack() as training:
            signals = training.enter_context(Signals())
            run.record("running")
            work = partial(train, said=run.damage)
            run.cluster.run(work, job, lambda: signals.received is not None or bool(interrupted and interrupted()))
            run.catch_up()
            if run.is_trained and signals.received is None:  # averaging will load it, so its checksums matter
                run.checkpoint = self.folder.newest_checkpoint(run.show)
            run.record_progress()
            if signals.received is not None:
                stopping.push(training.pop_all())
                raise run.interruption(signals.received)
        return run.is_trained

    def _finish(self, run: _OpenRun) -> Result:
        folder, checkpoint, show = self.folder, run.checkpoint, run.show
        if checkpoint is None:
            raise RunError(f"{folder.root} has no epoch yet, so there is nothing to average")
        recorded = folder.read_result() or {}
        if self._is_finished(recorded, checkpoint):
            show(Line(f"{folder.root} is finished; raise train.epochs to train it further"))
            return Result.read(folder, recorded)
        averages = average_and_score(Job(self.config, self.task, (), run.data), checkpoint, run.cluster, show)
        result = Result.read(folder, run.record("finished", **averages))
        for name, average in result.averages.items():
            if remark := average.unscored() or average.shortfall():
                show(Line(f"{name} {remark}", warning=True))
        return result

    def _is_finished(self, recorded: Mapping[str, Any], checkpoint: Checkpoint) -> bool:
        """Whether result.json has the averages of this checkpoint, and all their files are whole."""
        if recorded.get("status") != "finished" or recorded["steps"] != checkpoint.about["step"]:
            return False
        if any(recorded.get(key) != value for key, value in averaging_settings(self.config).items()):
            return False
        files = [recorded["weights"], *(entry["path"] for entry in recorded["averages"].values())]
        return all(is_whole(self.folder.root / name) for name in files)


class _OpenRun:
    """A run folder that this driver holds, with its data indexed: how far the run has come, and its result.json."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        cluster: Cluster,
        data: Data,
        show: Show,
        checkpoint: Checkpoint | None,
        damage: list[Event],
    ) -> None:
        self.damage = damage  # what has been said about checkpoints that were passed over
        self.went_back = False
        self.cluster, self.data, self.show, self.checkpoint = cluster, data, show, checkpoint
        self._config, self._folder = config, folder
        self._found = folder.checkpoints.names()
        self._summaries = data.summaries()

    @property
    def is_trained(self) -> bool:
        train = self._config.train
        return self.checkpoint is not None and Cursor.restored(self.checkpoint.about, train).finished(train)

    def announce(self) -> None:
        for name, summary in self._summaries.items():
            self.show(Line(f"{name}: {summary.describe()}"))
            for warning in summary.warnings():
                self.show(Line(f"{name}: {warning}", warning=True))
        if self.checkpoint is not None:
            about = self.checkpoint.about
            self.show(Line(f"resuming after step {about['step']} (epoch {about['epoch']})"))

    def catch_up(self) -> bool:
        """Move to the workers' last checkpoint, if they saved any. Only its manifest is read, so a stop is quick."""
        saved = [name for name in self._folder.checkpoints.names() if name not in self._found]
        if saved:
            self.checkpoint = self._folder.checkpoint(saved[0])
        return bool(saved)

    def interruption(self, signum: int) -> Interrupted:
        saved = f"saved at step {self.checkpoint.about['step']}" if self.checkpoint else "before the first step"
        flag = "--from-epoch" if self.went_back else "--overwrite"
        return Interrupted(f"interrupted, {saved}; to resume, run the same command again (without {flag})", signum)

    def record_progress(self) -> None:
        self.record("trained" if self.is_trained else "interrupted")

    def record_failure(self, error: Exception) -> None:
        """In the words that the command line ends with."""
        self.record("failed", error=str(error) if isinstance(error, InputError | RunError) else users_traceback(error))
        self._folder.add_event("failed")

    def record(self, status: str, **more: Any) -> dict[str, Any]:
        about = self.checkpoint.about if self.checkpoint else {}
        result = {
            "status": status,
            "epochs": about.get("epoch", 0),
            "steps": about.get("step", 0),
            "workers": about.get("workers"),
            "data": {name: asdict(summary) for name, summary in self._summaries.items()},
            "sample_rates": sample_rates(self.data),
            **more,
        }
        self._folder.write_result(result)
        return result


def build_trainer(config: ConfigLike, hooks: Iterable[Hook] = ()) -> Trainer:
    """A Trainer from a path, a dict or a Config, in raytrain's layout, ESPnet2's or PaddleX's."""
    return Trainer(config, hooks)
