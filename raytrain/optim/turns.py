"""Turns: the calls of a `step` that takes an optimizer's name, one after another on the same batch."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils._pytree import tree_map

from raytrain.config.train import TrainConfig
from raytrain.optim.optimizers import tasks_optimizers
from raytrain.task import Task, optimizer_argument

Step = Callable[[nn.Module, dict[str, Any]], Any]


class Turn(NamedTuple):
    """One pass over a batch's micro-batches, among those of its step."""

    name: str = ""  # none where one loss drives all optimizers
    first: bool = True
    last: bool = True


ONLY_TURN = Turn()


def in_order(names: list[str]) -> list[Turn]:
    return [Turn(name, at == 0, at == len(names) - 1) for at, name in enumerate(names)]


def turn_names(task: Task, optimizers: Iterable[str]) -> list[str]:
    """The names of a step's turns, given those of the optimizers."""
    return list(optimizers) if optimizer_argument(task) else [""]


def find_turn_names(train: TrainConfig, task: Task, model: nn.Module) -> list[str]:
    """`turn_names`, for commands that train nothing and so have no optimizers at hand."""
    if not optimizer_argument(task):
        return [""]
    return list(tasks_optimizers(train, task, model) or train.optimizers) or [""]


def step_in_turn(task: Task, name: str) -> Step:
    step: Any = task.step
    if not (name and (argument := optimizer_argument(task))):
        return task.step
    if argument.kind is argument.KEYWORD_ONLY:
        return partial(step, **{argument.name: name})
    return lambda model, batch: step(model, batch, name)


def without_turns(train: TrainConfig, task: Task, model: nn.Module) -> Task:
    """The task, with a `step(model, batch)` that takes every turn and returns the last one's result."""
    names = find_turn_names(train, task, model)
    if names == [""]:
        return task

    def step(model: nn.Module, batch: dict[str, Any]) -> Any:
        kept: dict[str, Any] = {}
        # Dicts of its own for each turn, so that each finds the same carry.
        batches = ({**tree_map(lambda leaf: leaf, batch), "kept": kept} for _ in names)
        return [step_in_turn(task, name)(model, each) for name, each in zip(names, batches, strict=True)][-1]

    vars(plain := copy(task))["step"] = step
    return plain
