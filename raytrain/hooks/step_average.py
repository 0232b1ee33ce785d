"""The running mean of the weights over all steps, from which the mean between any two epochs can be made."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from pydantic import PositiveInt

from raytrain.config.arguments import validated
from raytrain.errors import InputError
from raytrain.hooks.running_weights import RunningWeights
from raytrain.loop.hook import Hook, Priority
from raytrain.model.names import plain_name
from raytrain.store.names import STEP_MEAN
from raytrain.store.notes import with_attributes

if TYPE_CHECKING:
    from raytrain.loop.run import Run


class StepAverage(Hook):
    """Keeps the mean of the weights after every `every`-th step, in double precision, as `{N}epoch.step_mean.pth`.

    The search then also tries the mean over all steps of some epochs, and `raytrain average --window` writes one.
    """

    priority: int = Priority.VERY_LOW  # after the hooks that thaw or clip weights
    replicated = True
    loads_shards = True
    saves_as = STEP_MEAN

    @validated
    def __init__(self, every: PositiveInt = 1) -> None:
        self.every = every
        self._means = RunningWeights(torch.nn.Module(), torch.float64)  # empty, until `before_run` has the model
        self._began = self._count = 0

    def state_dict(self) -> dict[str, Any]:
        return {"means": dict(self._means.averages), "began": self._began, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load(state["means"])
        self._began, self._count = state["began"], state["count"]

    def before_run(self, run: Run) -> None:
        self._means, self._began, self._count = RunningWeights(run.model, torch.float64), run.step, 0

    def before_train_iter(self, run: Run) -> None:
        self._means.add_thawed()

    def after_train_iter(self, run: Run) -> None:
        if run.step % self.every == 0:
            self._count += 1
            self._means.follow(1 / self._count)

    def epoch_weights(self, run: Run, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """A tied weight has its mean under each of its names."""
        means = {id(self._means.weight(name)): mean for name, mean in self._means.averages.items()}
        model = run.model
        named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
        own = {plain_name(name): each for name, each in named if id(each) in means and plain_name(name) in weights}
        found = set(map(id, own.values()))
        if lacking := [name for name in self._means.averages if id(self._means.weight(name)) not in found]:
            raise InputError(f"step_average: the model's state dict has no '{lacking[0]}', so its mean has no place")
        types = {name: str(weights[name].dtype).removeprefix("torch.") for name in own}
        steps = {"began": self._began, "count": self._count, "types": types}
        return with_attributes(
            {**weights, **{name: means[id(each)] for name, each in own.items()}}, weights, steps=steps
        )
