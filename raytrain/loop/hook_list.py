"""A run's hooks, in order, as one worker calls them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any

from raytrain.determinism import reseed
from raytrain.loop.cursor import Cursor
from raytrain.loop.hook import Hook
from raytrain.loop.logger import LoggerHook
from raytrain.loop.run import Run
from raytrain.loop.votes import agree
from raytrain.metrics.summaries import learning_rates, training_values
from raytrain.parallel.dtensors import is_dtensor, map_leaves, shards_like
from raytrain.parallel.process_group import ProcessGroup
from raytrain.seeds import derive_seed
from raytrain.store.snapshot import encode, snapshot

QUEUEING_DEVICES = ("cuda",)
STAGES = tuple(name for name in vars(Hook) if name.startswith(("before_", "after_", "on_")))


def by_name(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """In calling order. The second hook of one name is `Name#2`."""
    seen: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        name = hook.name or type(hook).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
    return dict(sorted(named.items(), key=lambda item: item[1].priority))


class HookList:
    def __init__(self, hooks: Sequence[Hook], run: Run) -> None:
        self._run = run
        everyone = by_name(hooks)
        self._everyone = hooks
        self.named = {name: hook for name, hook in everyone.items() if run.is_main or not hook.main_only}
        self.variants = {hook.variant: hook for hook in everyone.values() if hook.variant}
        self._loggers = {name: hook for name, hook in everyone.items() if isinstance(hook, LoggerHook)}
        self._due: list[str] = []
        self.all_built_in = all(type(hook).__module__.startswith("raytrain.hooks.") for hook in hooks)
        # Reading a window at its own step would let the GPU run dry. Only a hook of the user's could tell it was late.
        self._logs_late = self.all_built_in and run.device.type in QUEUEING_DEVICES
        self._late: tuple[list[str], Cursor, dict[str, float]] | None = None
        self._calls = {stage: self._overriding(stage) for stage in STAGES}

    def call(self, stage: str) -> None:
        for method in self._calls[stage]:
            method(self._run)

    def call_seeded(self, stage: str) -> None:
        """Call a stage with a random state that a resume would give it too."""
        if self._calls[stage]:
            self.reseed(stage)
            self.call(stage)

    def reseed(self, purpose: str) -> None:
        run = self._run
        place = (0, 0) if purpose == "before_run" else (run.cursor.step, run.cursor.position)
        reseed(derive_seed(run.config.seed, purpose, *place), run.device)

    def users_take_part(self, *stages: str) -> bool:
        """Whether any worker calls code other than the built-in hooks' in these stages."""
        methods = (getattr(hook, stage) for hook in self._everyone for stage in stages)
        return not all(str(getattr(method, "__module__", "")).startswith("raytrain.") for method in methods)

    def swapped(self, variant: str | None) -> AbstractContextManager[None]:
        """The model holds that variant's weights inside this context."""
        return self.variants[variant].swapped(self._run) if variant else nullcontext()

    def begin_windows(self) -> None:
        """At an epoch's start."""
        self._run.meter.mark("epoch")
        for name, logger in self._loggers.items():
            if logger.by_epoch or self._run.step == 0:
                self._run.meter.mark(f"log {name}")

    def after_train_iter(self) -> None:
        """That stage, with the windows that end at this step. Workers meet here even for a main-only logger."""
        run = self._run
        self.log_late_windows()
        self._due = [name for name, logger in self._loggers.items() if logger.is_due(run)]
        if self._due and self._logs_late and run.epoch_step < run.epoch_steps:
            run.meter.cut()
            self._late, self._due = (self._due, copy(run.cursor), learning_rates(run.optimizers)), []
        if self._due:
            run.meter.sync()
        self.call("after_train_iter")
        if self._due:
            self._begin_next_windows()

    def after_skipped_iter(self) -> None:
        """That stage. Windows end where they would have, and one without a step that was trained on is not logged."""
        run = self._run
        self.log_late_windows()
        self._due = [name for name, logger in self._loggers.items() if logger.is_due(run)]
        if self._due:
            run.meter.sync()
        self.call_seeded("after_skipped_iter")
        self._log_due_windows()

    def log_late_windows(self) -> None:
        """Those that were cut off at an earlier step, as of that step. All workers call this together."""
        if self._late is None:
            return
        run, now = self._run, self._run.cursor
        (self._due, run.cursor, rates), self._late = self._late, None
        try:
            run.meter.sync_to_cut()
            for name in filter(self.named.__contains__, self._due):
                self._log_window(name, run, rates)
            self._begin_next_windows()
        finally:
            run.cursor = now

    def log_partial_windows(self) -> None:
        """After a step that a stop has made the epoch's last, which was not known when the loggers were asked."""
        self._due = [name for name, logger in self._loggers.items() if not (logger.ignore_last or name in self._due)]
        self._run.meter.sync()
        self._log_due_windows()

    def _log_due_windows(self) -> None:
        for name in self._due:
            if name in self.named and self._run.meter.since(f"log {name}").total("rows"):
                self._log_window(name, self._run)
        self._begin_next_windows()

    def _begin_next_windows(self) -> None:
        run = self._run
        for name in self._due:
            run.meter.mark(f"log {name}")
            if self._loggers[name].reset_flag:
                run.window = {}

    def _overriding(self, stage: str) -> list[Callable[[Run], Any]]:
        """Hooks that leave a stage alone are not called, so they cost nothing there."""
        calls = []
        for name, hook in self.named.items():
            method = getattr(hook, stage)
            if getattr(method, "__func__", None) is not getattr(Hook, stage):
                calls.append(method)
            if isinstance(hook, LoggerHook) and stage == "after_train_iter":
                calls.append(partial(self._log_window, name))
            elif isinstance(hook, LoggerHook) and stage == "after_epoch":
                calls.append(lambda run, logger=hook: logger.log_epoch(run, dict(run.metrics)))
        if not stage.endswith(("_iter", "_exception")) and self.users_take_part(stage):
            calls.append(lambda run: agree(run.process_group))  # finds a worker that gathers alone
        return calls

    def _log_window(self, name: str, run: Run, rates: dict[str, float] | None = None) -> None:
        if name in self._due:
            run.window = training_values(run.meter.since(f"log {name}"), run.optimizers, run.device) | (rates or {})
            self._loggers[name].log(run, dict(run.window))


class HookStates:
    """The hooks' part of a checkpoint: for each worker, each hook's state by name."""

    def __init__(self, hooks: HookList, group: ProcessGroup) -> None:
        self._hooks, self._group = hooks.named, group

    def state_dict(self) -> list[dict[str, Any]]:
        """A DTensor belongs to all workers, so each one's entry names the main worker's."""
        own = {name: state for name, hook in self._hooks.items() if (state := hook.state_dict())}
        sharded: dict[str, Any] = {}

        def taken_out(value: Any, path: str) -> Any:
            if not is_dtensor(value):
                return value
            sharded[path] = value
            return None

        apart = {name: state for name, state in own.items() if not self._hooks[name].replicated}
        encode({"hooks": {name: state for name, state in own.items() if self._hooks[name].main_only}})  # no DTensors
        apart = map_leaves(apart, taken_out)
        gathered = self._group.gather_on_main(snapshot({"hooks": apart})["hooks"] if self._group.rank else None)
        return [own, *(map_leaves(theirs, lambda value, path: sharded.get(path, value)) for theirs in gathered[1:])]

    def load_state_dict(self, by_rank: list[dict[str, Any]]) -> None:
        rank = self._group.rank
        saved = by_rank[0] | (by_rank[rank] if rank < len(by_rank) else {})
        for name, hook in self._hooks.items():
            if name in saved:
                hook.load_state_dict(saved[name] if hook.loads_shards else shards_like(snapshot(saved[name]), None))
