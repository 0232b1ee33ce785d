"""A run's hooks, from its config, from Python and from the defaults."""

import difflib
import warnings
from collections.abc import Iterable
from importlib import import_module

from raytrain.config import Config
from raytrain.config.arguments import check_arguments
from raytrain.config.train import HookConfig
from raytrain.errors import InputError, suggest
from raytrain.hooks.checkpoint import Checkpoint
from raytrain.hooks.console import Console
from raytrain.hooks.full_state import KeepFullStates
from raytrain.hooks.history import History
from raytrain.loop.hook import Hook, Priority
from raytrain.loop.hook_list import STAGES
from raytrain.loop.logger import LoggerHook
from raytrain.references import load_class

# Each stands in the module of its name.
BUILT_IN = {
    "checkpoint": "Checkpoint",
    "console": "Console",
    "early_stop": "EarlyStop",
    "ema": "EMA",
    "history": "History",
    "jsonl": "JsonLines",
    "mlflow": "MLflow",
    "periodic_average": "PeriodicAverage",
    "profiler": "Profiler",
    "step_average": "StepAverage",
    "tensorboard": "TensorBoard",
    "wandb": "WandB",
}
DEFAULTS = (Console, History, Checkpoint)


def assemble_hooks(config: Config, given: Iterable[Hook] = ()) -> list[Hook]:
    hooks = [*(_build(entry, f"hooks.{at}") for at, entry in enumerate(config.hooks)), *given]
    for hook in hooks:
        _check(hook)
    variants = [hook.variant for hook in hooks if hook.variant]
    if len(set(variants)) < len(variants):
        raise InputError(f"two hooks offer weights under one name ({', '.join(variants)}); keep one")
    for criterion in config.criteria:
        if criterion.variant not in ("", *variants):
            raise InputError(f"checkpoint.best: {criterion} needs the hook that makes '{criterion.variant}' weights")
    if config.checkpoint.full_every:
        hooks.append(KeepFullStates(config.checkpoint.full_every))
    return [*hooks, *(kind() for kind in DEFAULTS if not any(isinstance(hook, kind) for hook in hooks))]


def _build(entry: HookConfig, key: str) -> Hook:
    base = None
    if ":" in entry.name:
        cls = load_class(entry.name, Hook, key)
    elif (name := entry.name.lower()) in BUILT_IN:
        cls = getattr(import_module(f"raytrain.hooks.{name}"), BUILT_IN[name])
        base = LoggerHook if issubclass(cls, LoggerHook) else None
    else:
        raise InputError(f"{key}: there is no built-in hook '{entry.name}'; {suggest(entry.name, BUILT_IN)}")
    check_arguments(cls, entry.arguments, key, base=base)
    hook: Hook = cls(**entry.arguments)
    if entry.priority is not None:
        hook.priority = _priority(entry.priority, key)
    return hook


def _check(hook: Hook) -> None:
    if not isinstance(hook, Hook):
        cure = f"; write {hook.__name__}()" if isinstance(hook, type) else ""
        raise InputError(f"hooks: {hook!r} is not an instance of raytrain.Hook{cure}")
    name = type(hook).__name__
    if (priority := _priority(hook.priority, name)) != hook.priority:  # a frozen dataclass takes no assignment
        hook.priority = priority
    if hook.variant and type(hook).swapped is Hook.swapped:
        raise InputError(f"{name}.variant names a second set of weights; write `swapped`, or rename the attribute")
    if hook.variant and hook.main_only:
        raise InputError(f"{name}: a hook with a variant must run on every worker; remove main_only")
    for method in dir(type(hook)):
        if method.startswith(("before_", "after_", "on_")) and method not in STAGES:
            for stage in difflib.get_close_matches(method, STAGES, n=1, cutoff=0.8):
                warnings.warn(f"{name}.{method} is never called by the loop; did you mean '{stage}'?", stacklevel=1)


def _priority(priority: int | str, where: str) -> int:
    if isinstance(priority, str):
        if priority.upper() not in Priority.__members__:
            raise InputError(f"{where}: there is no priority '{priority}'; {suggest(priority, Priority.__members__)}")
        return Priority[priority.upper()]
    if not Priority.HIGHEST <= priority <= Priority.LOWEST:
        raise InputError(f"{where}: a priority is from 0 to 100, not {priority}")
    return priority
