"""A Task says what is trained: the model, its loss, and what is done to the data."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from raytrain.errors import InputError, suggest
from raytrain.references import load_class

if TYPE_CHECKING:
    import numpy as np
    import torch

    from raytrain.config import Config
    from raytrain.data.side import Side

ENTRY_POINT_GROUP = "raytrain.tasks"
_registry: dict[str, type[Task]] = {}


class Task:
    """Subclass this and write `build_model`; everything else is optional.

    >>> class Digits(Task, name="digits"):  # name= registers it, so that a config can say `task: digits`
    ...     def build_model(self):
    ...         return Net(**self.options)
    """

    side: Side
    """The corpora of `data.side` by name, for `transform`. Set only if the config has some."""
    statistics: Mapping[str, Any]
    """With `data.statistics`: each field's `mean`, `std` and `count`."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options: dict[str, Any] = dict(vars(self).get("options", {}) if options is None else options)
        """The config's `options`."""

    def __init_subclass__(cls, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if name is not None:
            _registry[name] = cls

    def build_model(self) -> torch.nn.Module:
        """Return a plain PyTorch model. It is called on each worker, after `torch.manual_seed(seed)`."""
        raise NotImplementedError

    def step(self, model: Any, batch: dict[str, Any]) -> Any:
        """Return `loss`, `(loss, stats)` or `(loss, stats, weight)` for one micro-batch, in training and validation.

        The loss and each stat are means over `weight` units, by default the rows. This default calls the model with
        the fields that its `forward` takes. With several optimizers, `step(self, model, batch, optimizer)` is called
        in each one's turn, with its name.
        """
        named, required, takes_any = _parameters(type(getattr(model, "_orig_mod", model)).forward)
        if missing := [name for name in required if name not in batch]:
            raise InputError(
                f"{type(model).__name__}.forward needs '{missing[0]}', but a batch holds {', '.join(batch)}; "
                f"rename one of them, or write {type(self).__name__}.step"
            )
        return model(**(batch if takes_any else {name: batch[name] for name in named if name in batch}))

    def prepare(self, record: dict[str, Any]) -> dict[str, Any] | list[dict[str, Any]] | None:
        """Change a record once, before indexing. The result is cached, and its lengths may differ.

        A list gives any number of records, each with an `id` of its own.
        """
        return record

    def transform(self, chunk: dict[str, Any], rng: np.random.Generator, training: bool) -> dict[str, Any]:
        """Change a chunk each time it is read. Draw random numbers from `rng`, so that a resume repeats them."""
        return chunk

    def shard_model(self, model: Any, mesh: Any) -> None:
        """Under FSDP2, shard some parts your own way over the workers' DeviceMesh. raytrain then shards the rest."""

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer] | None:
        """An optimizer of your own, a dict of several by name, or None for the config's."""
        return None

    def build_scheduler(self, optimizer: torch.optim.Optimizer, total_steps: int) -> Any:
        """A scheduler of your own, which moves after every step, or None for the config's. Asked for each optimizer."""
        return None

    def export_inputs(self, model: Any, batch: dict[str, Any]) -> dict[str, Any] | None:
        """The model's arguments for `raytrain export`, or None for those that `step` calls it with."""
        return None


def overrides(task: Task, method: str) -> bool:
    """Whether a task has its own version of one of Task's methods."""
    return getattr(type(task), method) is not getattr(Task, method)


def optimizer_argument(task: Task) -> inspect.Parameter | None:
    """The argument of the task's `step` that takes an optimizer's name: its third, or a keyword `optimizer`."""
    for at, each in enumerate(inspect.signature(task.step).parameters.values()):
        is_third = at == 2 and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        if is_third or (each.kind is each.KEYWORD_ONLY and each.name == "optimizer"):
            return each
    return None


def build_task(config: Config) -> Task:
    cls = config.task if isinstance(config.task, type) else find_task(config.task)
    if not issubclass(cls, Task):
        raise InputError(f"task: {cls.__name__} is not a subclass of raytrain.Task")
    if cls.build_model is Task.build_model:
        raise InputError(f"task: {cls.__name__} has no build_model method; add one that returns a torch.nn.Module")
    if inspect.signature(cls).parameters:
        task = cls(config.options)
    else:
        task = cls.__new__(cls)  # its own constructor takes nothing, and finds `self.options` there
        task.options = dict(config.options)
        cls.__init__(task)
    _check_methods(task)
    return task


def find_task(name: str) -> type[Task]:
    """The class behind `file.py:Class`, `module:Class`, a registered name or an installed package's entry point."""
    if ":" in name:
        return load_class(name, Task, "task")
    if name in _registry:
        return _registry[name]
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name in installed:
        return load_class(installed[name], Task, "task")
    if name.endswith(".py"):
        raise InputError(f"task: '{name}' names no class; write {name}:Class")
    known = [*_registry, *installed]
    raise InputError(
        f"task: no task is registered as '{name}'; {suggest(name, known) if known else 'write file.py:Class'}"
    )


def _check_methods(task: Task) -> None:
    """Else the call would fail deep in raytrain, after the start of the cluster, with no frame of the user's."""
    for name, method in vars(Task).items():
        if name.startswith("_") or not overrides(task, name):
            continue
        arguments = list(inspect.signature(method).parameters)
        try:
            own, keywords = inspect.signature(getattr(task, name), follow_wrapped=False), {}
            if name == "step" and (turn := optimizer_argument(task)) and turn.name in own.parameters:
                if turn.kind is turn.KEYWORD_ONLY:
                    keywords[turn.name] = turn.name
                else:
                    arguments.append("optimizer")
            own.bind(*arguments[1:], **keywords)
        except TypeError:
            raise InputError(f"task: {type(task).__name__}.{name} must take ({', '.join(arguments)})") from None


@lru_cache(maxsize=64)
def _parameters(forward: Any) -> tuple[Iterable[str], Iterable[str], bool]:
    """The names that a `forward` takes, those that it needs, and whether it takes any other."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return [each.name for each in named], [each.name for each in named if each.default is each.empty], takes_any
