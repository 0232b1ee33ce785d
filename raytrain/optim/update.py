"""From a batch to new weights: in each turn the gradient, its clipping, the optimizers and their schedules."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from raytrain.config import Config
from raytrain.data.feed import Batch
from raytrain.determinism import reseed
from raytrain.display import Line, Show
from raytrain.metrics.meter import Scores
from raytrain.metrics.outputs import Scalar
from raytrain.optim.optimizers import Optimizers, left_out_warning, parameters_of
from raytrain.optim.scaler import LossScaler
from raytrain.optim.schedule import RunLength
from raytrain.optim.scheduled import ScheduledOptimizer
from raytrain.optim.task_step import TaskStep
from raytrain.optim.turns import ONLY_TURN, Turn, in_order
from raytrain.parallel.reducer import local_gradients, multiply
from raytrain.seeds import derive_seed
from raytrain.task import Task


class _Loss:
    """A loss, and the optimizers that it drives: in a turn the one of that name, and otherwise all."""

    def __init__(self, name: str, optimizers: list[ScheduledOptimizer], scaler: LossScaler) -> None:
        self.name, self.optimizers, self.scaler = name, optimizers, scaler
        self.parameters: list[Tensor] = []
        self.clipped: list[tuple[list[Tensor], float | None]] = []  # parts of `parameters`, and their limits
        self.has_run = False

    def assign(self, trained: list[Tensor], clip_norm: float | None) -> None:
        """Those without a limit of their own are clipped together, as one optimizer's parameters would be."""
        owners: dict[Tensor, ScheduledOptimizer] = {
            parameter: each for each in self.optimizers for parameter in parameters_of(each.optimizer)
        }
        self.parameters = [parameter for parameter in trained if parameter in owners or not self.name]
        apart: dict[Any, list[Tensor]] = {}
        for parameter in self.parameters:
            owner = owners.get(parameter)
            apart.setdefault(owner if owner and owner.clip_norm else None, []).append(parameter)
        self.clipped = [(some, owner.clip_norm if owner else clip_norm) for owner, some in apart.items()]
        self.clipped = self.clipped or [([], None)]


class Update:
    """A turn whose gradient is not finite changes neither weights, buffers nor optimizers. The schedules move on."""

    def __init__(
        self, config: Config, task: Task, task_step: TaskStep, optimizers: Optimizers, length: RunLength, show: Show
    ) -> None:
        self._config, self._task_step, self._reducer, self._show = config, task_step, task_step.reducer, show
        self._named, length = optimizers, cache(length)
        self._optimizers = [
            ScheduledOptimizer(name, optimizer, config, task, self._reducer, length)
            for name, optimizer in optimizers.items()
        ]
        new_scaler = partial(LossScaler, config.train.precision, self._reducer.group.device)
        self._losses = {
            name: _Loss(name, [each for each in self._optimizers if name in ("", each.name)], new_scaler())
            for name in task_step.turn_names
        }
        self.schedulers = {each.name: each.schedule.scheduler for each in self._optimizers}
        self.schedule_lengths = {each.name: each.schedule.length for each in self._optimizers}
        self.state: dict[str, Any] = {  # the checkpoint's entries, in the order in which they are loaded
            **{_entry("optimizer", each.name): each.state for each in self._optimizers},
            **{_entry("scheduler", each.name): each.schedule for each in self._optimizers},
            **{_entry("scaler", name): loss.scaler for name, loss in self._losses.items()},
        }
        self.turn_norms: list[Scores] = []  # the last step's, each with weight 0 if it is not finite
        self._has_begun = False

    @property
    def scale_is_settling(self) -> bool:
        return any(loss.scaler.is_settling for loss in self._losses.values())

    def settle(self) -> None:
        for each in self._optimizers:
            each.state.settle()

    def begin_epoch(self) -> None:
        model = self._reducer.model
        self._parameters: Sequence[Tensor] = list(model.parameters())
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._assigned = self._assignment()
        model.zero_grad()
        for loss in self._losses.values():
            loss.assign(self._trained, self._config.train.clip_norm)
        if not self._has_begun and (warning := left_out_warning(self._named, model)):  # hooks have had their say
            self._show(Line(warning, warning=True))
        self._has_begun = True

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        for each in self._optimizers:
            each.schedule.end_epoch(metrics)

    def step(self, batch: Batch, step: int) -> tuple[list[Scores], Scalar | None]:
        """The scores, and the gradient's norm before clipping. With fused optimizers, the device is not waited for."""
        if self._assignment() != self._assigned:
            self.begin_epoch()  # a hook has frozen or thawed some parameters, or given them to an optimizer
        for parameter in self._trained:
            parameter.grad = None
        if "" in self._losses:
            return self._take(ONLY_TURN, batch, step)
        due = [each.name for each in self._optimizers if each.is_due(step)]
        taken = {turn.name: self._take(turn, batch, step) for turn in in_order(due)}
        self.turn_norms = [({name: norm}, _is_finite(norm)) for name, (_, norm) in taken.items()]
        if not taken:
            return self._task_step.sit_out(batch, step), None
        scores = [each for some, _ in taken.values() for each in some]
        return scores, sum(norm * norm for _, norm in taken.values()) ** 0.5

    def pass_over(self, step: int) -> None:
        """In place of `step`: only the schedules move. No state is carried across the gap."""
        self._task_step.carry.clear()
        for each in self._optimizers:
            if each.is_due(step):
                each.schedule.end_step()

    def _assignment(self) -> list[int]:
        """Changes when the parameters must be shared out again."""
        held = [len(group["params"]) for optimizer in self._named.values() for group in optimizer.param_groups]
        return [parameter.requires_grad for parameter in self._parameters] + held

    def _take(self, turn: Turn, batch: Batch, step: int) -> tuple[list[Scores], Scalar]:
        reducer, loss = self._reducer, self._losses[turn.name]
        reducer.select(loss.parameters, turn.name)
        reducer.buffers.remember()
        scores = self._task_step.train(batch, step, loss.scaler.backward, turn)
        if self._config.train.exact:  # each worker's last micro-batch has left it a random state of its own
            key = f"update {turn.name}".rstrip()
            reseed(derive_seed(self._config.seed, key, step, batch.step), reducer.group.device)
        if turn.name and not loss.has_run and loss.parameters and all(each.grad is None for each in loss.parameters):
            self._show(Line(f"the loss of {turn.name} reaches none of its parameters; look for detach()", warning=True))
        loss.has_run = True
        norm: Any = self._clip(loss)
        loss.scaler.adjust(norm)
        due = [each for each in loss.optimizers if each.is_due(step)]
        if all(each.skips_on_device for each in due):
            finite = norm.isfinite()
            for each in due:
                each.step_unless((~finite).float())
            reducer.buffers.revert_unless(finite)
        elif math.isfinite(norm := norm.item()):
            for each in due:
                each.step()
        else:
            reducer.buffers.revert()
        for each in due:
            each.schedule.end_step()
        return scores, norm

    def _clip(self, loss: _Loss) -> Tensor:
        """Unscale and clip the gradient, and return the norm that it had in between."""
        norms = []
        for parameters, limit in loss.clipped:
            gradients = local_gradients(parameters)
            if loss.scaler.scale is not None:
                multiply(gradients, loss.scaler.scale.reciprocal())
            norms.append(norm := self._reducer.norm(gradients))
            if limit is not None:
                multiply(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def _entry(kind: str, name: str) -> str:
    return f"{kind}.{name}" if name else kind


def _is_finite(norm: Scalar) -> Scalar:
    return norm.isfinite().float() if isinstance(norm, Tensor) else float(math.isfinite(norm))
