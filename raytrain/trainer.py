"""The driver's side of a run: check, index, train, average, score."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from raytrain.cluster import connect
from raytrain.cluster.in_process import InProcess
from raytrain.cluster.preflight import check_output
from raytrain.cluster.signals import Signals
from raytrain.config import Config
from raytrain.data.split import Data, default_cache, load_data
from raytrain.display import Display, Line, Show
from raytrain.errors import InputError, Interrupted, RunError
from raytrain.files import Location
from raytrain.finishing import average_and_score
from raytrain.hooks.assembly import assemble_hooks
from raytrain.loop.course import Cursor
from raytrain.loop.hook import Hook
from raytrain.loop.job import Job
from raytrain.loop.optimizers import check_optimizer
from raytrain.loop.schedulers import check_scheduler
from raytrain.references import reference_to
from raytrain.reporting import report_or_warn
from raytrain.results import Result
from raytrain.resuming import check_resume
from raytrain.store.folder import RunFolder
from raytrain.store.names import CONFIG, is_weights_file
from raytrain.task import build_task

if TYPE_CHECKING:
    from raytrain.cluster.session import Cluster
    from raytrain.store.checkpoints import Checkpoint

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]


@dataclass
class _Opened:
    """A run folder that this driver holds, with its data indexed."""

    cluster: Cluster | InProcess
    data: Data
    show: Show
    checkpoint: Checkpoint | None


class Trainer:
    """Trains the run in `config.output`, or goes on with it.

    `overwrite` deletes a run that is there already. `accept_changes` goes on with one whose config or data have
    changed. `show` takes what would go to stderr.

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
        show: Show | None = None,
    ) -> None:
        self.config = Config.of(config)
        self.task = build_task(self.config)
        self.hooks = [hooks] if isinstance(hooks, Hook) else list(hooks)
        self.folder = RunFolder(self.config.output)
        self._overwrite, self._accept_changes, self._show = overwrite, accept_changes, show
        assemble_hooks(self.config, self.hooks)
        check_optimizer(self.config.train.optimizer)
        if self.config.train.scheduler:
            check_scheduler(self.config.train.scheduler)

    def fit(self) -> Result:
        """Train what is left, then average and score. Raises `Interrupted` after saving on SIGINT or SIGTERM."""
        with self._open() as opened:
            if not self._train(opened, None):
                raise self._interruption(opened, signal.SIGTERM)
            result = self._finish(opened)
            if self.config.report:
                report_or_warn(self.folder.root, opened.show)
            return result

    def train(self, interrupted: Callable[[], bool] | None = None) -> bool:
        """Train, without averaging, to the end or until `interrupted()` is true. Returns whether it was the end."""
        with self._open() as opened:
            return self._train(opened, interrupted)

    def finish(self) -> Result:
        """Average and score the epochs that the run has, without training."""
        with self._open() as opened:
            return self._finish(opened)

    @contextmanager
    def _open(self) -> Iterator[_Opened]:
        config, folder = self.config, self.folder
        check_output(config.output)
        if not (folder.is_empty() or folder.is_run()):
            raise InputError(f"output: {folder.root} exists and is not a run; choose a new or empty folder")
        if self._overwrite:
            self._check_starting_weights()
        with ExitStack() as stack:
            show = self._show or stack.enter_context(Display())
            stack.enter_context(folder.lock())
            cluster: Cluster | InProcess
            cluster = (
                InProcess(config, show) if config.cluster.workers == 0 else stack.enter_context(connect(config, show))
            )
            checkpoint = None if self._overwrite else folder.newest_checkpoint(show)
            cache = config.data.cache or (folder.root / "cache" if cluster.shared_cache else default_cache())
            data = load_data(config, self.task, cache=Location.of(cache), parallel_map=cluster.map, show=show)
            if checkpoint is not None and not self._accept_changes:
                check_resume(self._stored_config(), config, checkpoint.about, self.task, data)
            if self._overwrite:  # only now that the new run is known to have its data
                folder.clear()
                self._overwrite = False
            opened = _Opened(cluster, data, show, checkpoint)
            if self._accept_changes and checkpoint is not None:
                self._record(opened, "trained" if self._is_trained(opened) else "interrupted")
            stored = folder.read_bytes(CONFIG)
            # A registered name would mean nothing to a process that has not imported the task.
            folder.write_config(config.to_dict() | ({} if ":" in str(config.task) else self._task_reference()))
            try:
                yield opened
            except Exception as error:
                with suppress(InputError, RunError):  # the storage may be what failed
                    opened.checkpoint = folder.newest_checkpoint()
                with suppress(RunError):
                    if stored and checkpoint is not None and opened.checkpoint == checkpoint:
                        folder.write_bytes(CONFIG, stored)  # nothing was trained under the new one
                    self._record(opened, "failed", error=str(error) or type(error).__name__)
                raise

    def _check_starting_weights(self) -> None:
        """The run that --overwrite deletes may be where the new one's weights come from."""
        root = self.folder.root
        for init in self.config.train.init:
            file = Location.of(init.path)
            if root.is_local and file.is_local:
                file, root = (Location.of(os.path.realpath(each.path)) for each in (file, root))
            if is_weights_file(file.name) and str(file.parent) == str(root):
                raise InputError(
                    f"train.init: {init.path} belongs to the run that --overwrite would delete; copy it elsewhere, or "
                    "choose another output"
                )

    def _task_reference(self) -> dict[str, str]:
        return {"task": reference_to(type(self.task))}

    def _stored_config(self) -> Config:
        return Config.from_dict(self.folder.read_config())

    def _is_trained(self, opened: _Opened) -> bool:
        train = self.config.train
        return opened.checkpoint is not None and Cursor.restored(opened.checkpoint.about, train).finished(train)

    def _train(self, opened: _Opened, interrupted: Callable[[], bool] | None) -> bool:
        if self._is_trained(opened):
            return True
        for name, split in {"train": opened.data.train, "valid": opened.data.valid}.items():
            if split is not None:
                figures = split.figures()
                opened.show(Line(f"{name}: {figures.describe()}"))
                for warning in figures.warnings():
                    opened.show(Line(f"{name}: {warning}", warning=True))
        if opened.checkpoint is not None:
            about = opened.checkpoint.about
            opened.show(Line(f"resuming after step {about['step']} (epoch {about['epoch']})"))
        self._record(opened, "running")
        job = Job(self.config, self.task, assemble_hooks(self.config, self.hooks), opened.data)
        with Signals() as signals:
            opened.cluster.train(job, lambda: signals.received is not None or bool(interrupted and interrupted()))
        opened.checkpoint = self.folder.newest_checkpoint(opened.show)
        trained = self._is_trained(opened)
        self._record(opened, "trained" if trained else "interrupted")
        if signals.received is not None:
            raise self._interruption(opened, signals.received)
        return trained

    def _interruption(self, opened: _Opened, signum: int) -> Interrupted:
        saved = f"saved at step {opened.checkpoint.about['step']}" if opened.checkpoint else "before the first step"
        return Interrupted(f"interrupted, {saved}; to resume, run the same command again (without --overwrite)", signum)

    def _finish(self, opened: _Opened) -> Result:
        folder, show = self.folder, opened.show
        recorded = folder.read_result() or {}
        if recorded.get("status") == "finished" and self._stands(recorded, opened):
            show(Line(f"{folder.root} is finished; raise train.epochs to train it further"))
            return Result.read(folder, recorded)
        if opened.checkpoint is None:
            raise RunError(f"{folder.root} has no epoch yet, so there is nothing to average")
        averages = average_and_score(
            folder, opened.checkpoint, self.config, self.task, opened.data.valid, opened.cluster.call, show
        )
        result = Result.read(folder, self._record(opened, "finished", **averages))
        for name, average in result.averages.items():
            if shortfall := average.shortfall():
                show(Line(f"{name} {shortfall}", warning=True))
        return result

    def _stands(self, recorded: Mapping[str, Any], opened: _Opened) -> bool:
        """Whether a finished run's result is that of the newest checkpoint, with all its files."""
        files = [recorded["weights"], *(entry["path"] for entry in recorded["averages"].values())]
        current = opened.checkpoint is not None and recorded["steps"] == opened.checkpoint.about["step"]
        return current and all((self.folder.root / name).exists() for name in files)

    def _record(self, opened: _Opened, status: str, **more: Any) -> dict[str, Any]:
        about = opened.checkpoint.about if opened.checkpoint else {}
        splits = {"train": opened.data.train, "valid": opened.data.valid}
        result = {
            "status": status,
            "epochs": about.get("epoch", 0),
            "steps": about.get("step", 0),
            "workers": about.get("workers"),
            "data": {name: asdict(split.figures()) for name, split in splits.items() if split is not None},
            **more,
        }
        self.folder.write_result(result)
        return result


def build_trainer(config: ConfigLike, hooks: Iterable[Hook] = ()) -> Trainer:
    """A Trainer from a path, a dict or a Config, in raytrain's layout, ESPnet2's or PaddleX's."""
    return Trainer(config, hooks)
