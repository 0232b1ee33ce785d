"""From a gradient to new weights: loss scaling, clipping, the optimizer and the schedule."""

import math
import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from raytrain.config import Config, Criterion
from raytrain.errors import InputError, suggest
from raytrain.loop.course import Course
from raytrain.loop.optimizers import build_optimizer
from raytrain.loop.outputs import Scalar
from raytrain.loop.schedulers import build_scheduler, length_key, resume_scheduler
from raytrain.loop.strategy import Strategy, multiply
from raytrain.task import Task, overrides

FIRST_LOSS_SCALE = 2.0**16
STEPS_BEFORE_SCALE_GROWS = 2000


class Update:
    """A step whose gradient is not finite changes neither weights, buffers nor optimizer. The schedule moves on."""

    def __init__(self, config: Config, task: Task, strategy: Strategy, course: Course) -> None:
        self._strategy, self._clip_norm = strategy, config.train.clip_norm
        device = strategy.team.device
        self.optimizer: Any = task.build_optimizer(strategy.model) or build_optimizer(
            config.train.optimizer, strategy.model, device
        )
        self._settings = _settings(self.optimizer)
        self._names_by_group()
        self._build_schedule(config, task, course)
        self._fused = all(group.get("fused") for group in self.optimizer.param_groups)
        self._has_stepped = False
        self._finite_steps = torch.zeros((), dtype=torch.int32, device=device)
        if config.train.precision == "fp16":
            strategy.loss_scale = torch.full((), FIRST_LOSS_SCALE, device=device)

    def _names_by_group(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._strategy.model.named_parameters()}
        try:
            return [[names[id(each)] for each in group["params"]] for group in self.optimizer.param_groups]
        except KeyError:
            raise InputError("the optimizer has parameters that are not the model's; add them to the model") from None

    def _build_schedule(self, config: Config, task: Task, course: Course) -> None:
        length = cache(course.length)
        self._schedule = config.train.scheduler
        self._watched = Criterion.parse((self._schedule and self._schedule.metric) or str(config.criteria[0]))
        self.schedule_length: int | None = None  # where the schedule took it from the run
        self.scheduler: Any = None
        self._interval = ""
        if overrides(task, "build_scheduler"):
            self.scheduler = task.build_scheduler(self.optimizer, length()[1])
        if self.scheduler is not None:
            self._schedule, self.schedule_length = None, length()[1]
            self._interval = "metric" if isinstance(self.scheduler, ReduceLROnPlateau) else "step"
        elif self._schedule is not None:
            self._schedule = self._schedule.model_copy(update={"metric": str(self._watched)})
            self.scheduler, self._interval = build_scheduler(
                self._schedule, self.optimizer, lambda: length()[1], lambda: length()[0]
            )
            self._schedule_start = deepcopy(self.scheduler.state_dict())
            if length_key(self._schedule):
                self.schedule_length = length()[self._interval == "step"]

    def step(self) -> Scalar:
        """Returns the gradient's norm before clipping. With a fused optimizer, nothing is read from the device."""
        strategy = self._strategy
        gradients = strategy.gradients()
        if strategy.loss_scale is not None:
            multiply(gradients, strategy.loss_scale.reciprocal())
        norm = strategy.norm(gradients)
        if self._clip_norm is not None:
            multiply(gradients, (self._clip_norm / (norm + 1e-6)).clamp(max=1.0))
        if strategy.loss_scale is not None:
            self._rescale(strategy.loss_scale, norm.isfinite())
        # Fused SGD that skips its very first step is left with momentum that was never written.
        result = self._step_on_device(norm) if self._fused and self._has_stepped else self._step_on_host(norm)
        if self._interval == "step":
            self._move_schedule()
        return result

    def _step_on_host(self, norm: Tensor) -> float:
        value = norm.item()
        if math.isfinite(value):
            self.optimizer.step()
            self._has_stepped = True
        else:
            self._strategy.buffers.revert()
        return value

    def _step_on_device(self, norm: Tensor) -> Tensor:
        finite = norm.isfinite()
        self.optimizer.found_inf = (~finite).float()  # how torch's GradScaler has a fused kernel skip its step
        self.optimizer.step()
        self._strategy.buffers.revert_unless(finite)
        return norm

    def _rescale(self, scale: Tensor, finite: Tensor) -> None:
        self._finite_steps.add_(1).mul_(finite)
        grows = self._finite_steps >= STEPS_BEFORE_SCALE_GROWS
        scale.mul_(torch.where(finite, grows + 1.0, 0.5))
        self._finite_steps.mul_(~grows)

    def _move_schedule(self) -> None:
        if self._has_stepped:
            self.scheduler.step()
            return
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about moving before the optimizer has
            self.scheduler.step()

    @property
    def scale_is_settling(self) -> bool:
        """Skipped steps are how fp16 finds its loss scale."""
        return self._strategy.loss_scale is not None and self._strategy.loss_scale.item() > 1

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        if self._interval == "epoch":
            self._move_schedule()
        elif self._interval == "metric" and f"{self._watched.phase}.loss" in metrics:
            name = self._watched.name
            if name not in metrics:
                raise InputError(f"train.scheduler.metric: there is no score '{name}'; {suggest(name, metrics)}")
            self.scheduler.step(metrics[name])

    def state_dict(self) -> dict[str, Any]:
        """All workers call this together."""
        return {
            "optimizer": self._strategy.whole(self.optimizer.state_dict()),
            "optimizer_class": type(self.optimizer).__name__,
            "settings": self._settings,
            "added_groups": self._names_by_group()[len(self._settings) :],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "scheduler_class": type(self.scheduler).__name__,
            "loss_scale": self._strategy.loss_scale,
            "finite_steps": self._finite_steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A setting that the config has changed since wins over the saved one; another optimizer starts afresh."""
        same_optimizer = state["optimizer_class"] == type(self.optimizer).__name__
        same_scheduler = state["scheduler_class"] == type(self.scheduler).__name__
        if same_optimizer:
            self._add_groups(state.get("added_groups", []))
            self._load_optimizer(state["optimizer"], state["settings"], keep_rate=same_scheduler)
        if self.scheduler is not None and same_scheduler:
            if self._schedule is None:
                self.scheduler.load_state_dict(state["scheduler"])
            else:
                self.scheduler.load_state_dict(deepcopy(self._schedule_start))  # this may be the second restore
                resume_scheduler(self.scheduler, state["scheduler"])
        if self._strategy.loss_scale is not None and state["loss_scale"] is not None:
            self._strategy.loss_scale.copy_(state["loss_scale"])
            self._finite_steps.copy_(state["finite_steps"])

    def _add_groups(self, added: list[list[str]]) -> None:
        """The groups that hooks had added. A stage that a resume enters again may add one of them a second time."""
        optimizer, parameters = self.optimizer, dict(self._strategy.model.named_parameters())
        missing = [[parameters[name] for name in names] for names in added]
        missing = missing[len(optimizer.param_groups) - len(self._settings) :]
        if not missing:
            return
        add, restored = optimizer.add_param_group, {frozenset(map(id, group)) for group in missing}
        for group in missing:
            add({"params": group})

        def add_unless_restored(group: dict[str, Any]) -> None:
            given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            if frozenset(map(id, given)) not in restored:
                add({**group, "params": given})

        optimizer.add_param_group = add_unless_restored

    def _load_optimizer(self, saved: Mapping[str, Any], old_settings: list[dict[str, Any]], keep_rate: bool) -> None:
        own = self.optimizer.param_groups
        if [len(group["params"]) for group in own] != [len(group["params"]) for group in saved["param_groups"]]:
            raise InputError("the checkpoint's optimizer trains other parameters than this config's; start a new run")
        groups = []
        for current, group, old, new in zip(own, saved["param_groups"], old_settings, self._settings, strict=False):
            group = {**group, **{key: value for key, value in new.items() if key != "lr" and old.get(key) != value}}
            for key in {"lr", "initial_lr"} & current.keys():
                if not keep_rate or not old["lr"]:
                    group[key] = current[key]
                elif old["lr"] != new["lr"]:
                    group[key] = group[key] * new["lr"] / old["lr"]
            groups.append(group)
        groups += saved["param_groups"][len(groups) :]  # those that hooks added
        parameters = [parameter for group in own for parameter in group["params"]]
        state = {
            at: {key: self._strategy.like(value, parameters[at]) for key, value in values.items()}
            for at, values in saved["state"].items()
        }
        self.optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})


def _settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each group's arguments, before any schedule has touched them."""
    return [
        {key: float(value) if key == "lr" else value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
