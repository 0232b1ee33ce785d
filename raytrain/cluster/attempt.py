"""One Ray Train run, watched from the driver until its workers have finished or are gone."""

from __future__ import annotations

import contextlib
import math
import pickle
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
import ray.train

from raytrain.cluster.budget import Needs
from raytrain.cluster.failures import START_SECONDS, Failure, Watch, first_line
from raytrain.cluster.internals.core import adopt_group, remove_group
from raytrain.cluster.internals.train import LeanTrainer
from raytrain.cluster.link import Link
from raytrain.cluster.messages import DataTaskLost, Finished, Logged, Printed, Pulse, show_printed
from raytrain.cluster.worker import PeersConfig, run_worker
from raytrain.display import Show
from raytrain.errors import RunError

POLL_SECONDS = 0.25  # each call takes milliseconds of CPU from workers that share this machine
# After one worker has failed, the others have this long to notice, run their hooks and finish a save.
GRACE_SECONDS = 2.0
# Ray Train cannot be called off while it starts its workers, and it gives them a minute.
TEARDOWN_SECONDS = 90.0


@dataclass
class Attempt:
    mailbox: Any
    needs: Needs
    workers: int
    show: Show
    log: Callable[[str], None]
    stuck_seconds: float = math.inf
    patience: float = math.inf  # how long workers go on while the driver is silent
    data_task_lost: Callable[[str], None] = lambda reason: None

    nodes: set[str] = field(init=False, default_factory=set)  # those that the workers are on
    _name: str = field(init=False, default_factory=lambda: secrets.token_hex(8))
    _actors: dict[int, Any] = field(init=False, default_factory=dict)
    _group: str | None = field(init=False, default=None)
    _finished: set[int] = field(init=False, default_factory=set)
    _failures: dict[int, Failure] = field(init=False, default_factory=dict)
    _error: Exception | None = field(init=False, default=None)
    _lost: Exception | None = field(init=False, default=None)

    def run(self, work: Callable[[Link], None], save: Callable[[], bool]) -> str | None:
        """Run `work` on every worker, and pass on `save`. Gives what was lost, if anything; raises a worker's error."""
        watch = Watch(self.stuck_seconds)
        self.mailbox.collect.remote(self._name, "go")  # from now on it takes this attempt's letters
        # On the main thread, `fit` would take SIGINT for itself and kill the workers.
        fitting = threading.Thread(target=self._fit, args=(work,), name="raytrain-fit", daemon=True)
        fitting.start()
        deadline, start_by = math.inf, time.monotonic() + max(self.stuck_seconds, START_SECONDS)
        try:
            while time.monotonic() < deadline:
                fitting.join(POLL_SECONDS)
                ended = not fitting.is_alive()  # asked before the mail is taken, or the last letters could be missed
                saving = save()
                self._collect(saving, watch)
                if saving and not self._actors:
                    return None  # nothing to save yet; workers that start later are told to quit
                if ended:
                    break
                if not self._actors and time.monotonic() > start_by:
                    raise RunError("Ray Train has started no worker within cluster.stuck_seconds; see logs/ray.log")
                if self._failures:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                elif verdict := watch.verdict(time.monotonic()):
                    raise RunError(verdict)
        finally:
            self._end(fitting)
        return self._outcome()

    def _fit(self, work: Callable[[Link], None]) -> None:
        def train_function() -> None:
            start()

        start = partial(run_worker, work, self.mailbox, self._name, self.patience)
        api: Any = ray.train  # a type checker sees the classes of the old Ray Train
        scaling = api.ScalingConfig(
            num_workers=self.workers, use_gpu="GPU" in self.needs.worker, resources_per_worker=self.needs.worker
        )
        # Retries are raytrain's, and so are checkpoints: Ray's storage holds nothing, and only the controller sees it.
        never = api.FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
        quiet = api.LoggingConfig(log_level="ERROR")
        try:
            with tempfile.TemporaryDirectory(prefix="raytrain-", ignore_cleanup_errors=True) as storage:
                run = api.RunConfig(f"raytrain-{self._name}", storage, failure_config=never, logging_config=quiet)
                LeanTrainer(train_function, backend_config=PeersConfig(), scaling_config=scaling, run_config=run).fit()
        except Exception as error:
            self._error = error

    def _collect(self, save: bool, watch: Watch) -> None:
        """A letter is pickled messages, but for a worker's first, which `Link.open` sends."""
        for rank, letter in ray.get(self.mailbox.collect.remote(self._name, "save" if save else "go")):
            if isinstance(letter, bytes):
                for message in pickle.loads(letter):
                    self._read(rank, message, watch)
                continue
            with contextlib.suppress(ray.exceptions.RayError):  # it may be dead already
                self._actors[rank], node, group = ray.get(letter[0], timeout=10)
                self.nodes.add(node)
                if group and not self._group:
                    self._group = group
                    adopt_group(group, self.mailbox)

    def _read(self, rank: int, message: Any, watch: Watch) -> None:
        if isinstance(message, Pulse):
            if rank not in self._finished:
                watch.hear(rank, message, time.monotonic())
        elif isinstance(message, Printed):
            show_printed(message, f"[worker {rank}] " if rank else "")
        elif isinstance(message, Logged):
            self.log(f"worker {rank}: {message.text}")
        elif isinstance(message, DataTaskLost):
            self.log(f"worker {rank}: {message.reason}")
            self.data_task_lost(f"a data task of worker {rank} was lost")
        elif isinstance(message, Finished):
            self._finished.add(rank)
            watch.forget(rank)
        elif isinstance(message, Failure):
            self.log(f"worker {rank} failed: {message.text}")
            self._failures[rank] = message
        else:
            self.show(message)

    def _end(self, fitting: threading.Thread) -> None:
        """Leave no worker that could write, and nothing reserved."""
        self._lost = self._error  # what Ray Train says from here on is only the echo of these kills
        with contextlib.suppress(ray.exceptions.RayError):
            self.mailbox.collect.remote("", "quit")
            if fitting.is_alive() or self._error:
                for actor in self._actors.values():
                    ray.kill(actor)
                fitting.join(TEARDOWN_SECONDS)
            if self._group:
                remove_group(self._group)
        self._actors.clear()

    def _outcome(self) -> str | None:
        for rank, failure in self._failures.items():
            if failure.kind != "peer":
                raise failure.error(rank)
        if len(self._finished) == self.workers:
            return None
        self.log(f"Ray Train: {self._lost}")
        if isinstance(self._lost, ray.train.WorkerGroupError):
            rank, error = min(self._lost.worker_failures.items())
            cause = "ran out of memory" if "low on memory" in str(error) else "was lost"
            return f"worker {rank} {cause}"
        if silent := set(range(self.workers)) - self._finished - set(self._failures):
            return f"worker {min(silent)} was lost" if self._failures else f"Ray Train failed ({_gist(self._lost)})"
        return f"the workers lost each other ({next(iter(self._failures.values())).text})"


def _gist(error: Exception | None) -> str:
    return first_line(getattr(error, "controller_failure", error) or RuntimeError("no reason given"))
