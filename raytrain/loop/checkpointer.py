"""Saves and restores a run's state, which is a dict of named objects, and writes each epoch's weights."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Protocol

import torch

from raytrain.loop.hook_list import HookList
from raytrain.loop.run import Run
from raytrain.model.modes import Modes
from raytrain.nbest.retention import Retention
from raytrain.parallel.saving import Saver
from raytrain.phase import TRAIN
from raytrain.store.names import epoch_file
from raytrain.store.snapshot import snapshot


class Stateful(Protocol):
    """A part of a checkpoint. All workers call each method together."""

    def state_dict(self) -> Any:
        """The main worker's result is the one that is saved, with every worker's slices of the DTensors in it."""

    def load_state_dict(self, state: Any, /) -> None:
        """Leaves `state` as it is. What were DTensors come as `Sharded`."""


class Attribute:
    """Makes a part of a checkpoint out of a plain value that `owner` holds."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def state_dict(self) -> Any:
        return getattr(self._owner, self._name)

    def load_state_dict(self, state: Any) -> None:
        setattr(self._owner, self._name, snapshot(state))


class Checkpointer:
    """All workers call each method together. They copy, and their writers do the rest in the background.

    `parts["model"]` also gives the epoch files. `about` is what the driver must know without loading a checkpoint.
    """

    def __init__(
        self,
        run: Run,
        hooks: HookList,
        modes: Modes,
        saver: Saver,
        parts: Mapping[str, Stateful],
        about: Mapping[str, Any],
    ) -> None:
        self._run, self._hooks, self._parts, self._about = run, hooks, parts, about
        self._modes, self._saver = modes, saver
        self._retain = Retention(run.folder, run.config.criteria, run.config.checkpoint)

    def save(self, epoch_weights: bool = False) -> None:
        """Commit a checkpoint. With `epoch_weights`, the epoch's files go before it and retention after it."""
        run, started = self._run, time.perf_counter()
        run.requests.discard("save")
        run.cursor.saving &= run.cursor.validating  # a pause there does not settle a request to save the epoch
        self._hooks.log_late_windows()
        self._saver.begin(run.step)
        with nullcontext() if run.phase else self._modes.as_in_files():
            state = self._copy("model", ["model"])
            if epoch_weights:
                self._save_epoch(state.get("model"))
        self._hooks.call("before_checkpoint")
        run.meter.sync()
        state |= self._copy("state", [name for name in self._parts if name != "model"])
        made_by = {"workers": run.world_size, "threads": torch.get_num_threads(), "torch": str(torch.__version__)}
        self._saver.commit(state, {**run.cursor.stored(run.config.train), **self._about, **made_by})
        if epoch_weights:
            self.tidy_epochs()
        run.meter.add_seconds("time.save", time.perf_counter() - started)
        self._hooks.call("after_checkpoint")

    def restore(self, state: Mapping[str, Any]) -> None:
        cursor = self._run.cursor
        self._modes.match(model_trains=not cursor.validating, optimizers_train=cursor.under_way == TRAIN)
        for name, part in self._parts.items():
            if name in state:
                part.load_state_dict(state[name])

    def tidy_epochs(self) -> None:
        """Make the epoch files agree with the newest checkpoint."""
        run = self._run
        if run.is_main:
            run.writer.submit(self._retain, list(run.history))

    def _save_epoch(self, weights: Any) -> None:
        run = self._run
        self._saver.save_weights(epoch_file(run.epoch), weights)
        for variant in self._hooks.variants:
            with self._hooks.swapped(variant):
                self._saver.save_apart(epoch_file(run.epoch, variant), self._parts["model"].state_dict())
        for hook in self._hooks.named.values():
            if hook.saves_as:
                own = hook.epoch_weights(run, self._parts["model"].state_dict())
                self._saver.save_apart(epoch_file(run.epoch, hook.saves_as), own)

    def _copy(self, name: str, parts: list[str]) -> dict[str, Any]:
        return self._saver.copy(name, {part: self._parts[part].state_dict() for part in parts}) or {}
