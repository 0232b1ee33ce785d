"""BatchNorm's statistics, measured for averaged weights: the mean of the epochs' statistics fits no one of them."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raytrain.data.feed import Batch
from raytrain.model.names import plain_name
from raytrain.optim.task_step import TaskStep

_STATISTICS = ("running_mean", "running_var")


def learning_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    """Of a model in training mode, the layers that update their statistics, under each name that they have."""
    return {
        plain_name(name): module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
    }


def measure_statistics(norms: Mapping[str, _BatchNorm], step: TaskStep, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """Put the mean of the forward passes' statistics into `norms`, and return it by the keys of a state dict.

    All workers call this together, and each pass counts by its size. The rest of the model stays in eval mode, so no
    other buffer changes. A layer that no pass reached with finite values keeps what it had.
    """
    before = {layer: _statistics(layer) for layer in norms.values()}
    sums = {layer: own.new_zeros(3, layer.num_features) for layer, own in before.items()}  # the last row has the sizes
    has_rows = False

    def add(layer: _BatchNorm, inputs: Any, output: Tensor) -> None:
        found = _statistics(layer)
        terms = torch.cat([found, torch.ones_like(found[:1])]).where(found.isfinite().all(), 0)
        sums[layer] += terms * output.numel() * has_rows  # under FSDP2, a worker without rows runs a filler
        layer.reset_running_stats()  # or a NaN would stay

    with ExitStack() as restore:
        for layer in before:
            restore.enter_context(layer.register_forward_hook(add))
            restore.callback(vars(layer).update, training=False, momentum=layer.momentum)
            layer.training, layer.momentum = True, 1.0
            layer.reset_running_stats()
        for batch in batches:
            has_rows = bool(batch.slots)
            step.validate(batch)
    totals = step.reducer.group.sum(torch.cat([*sums.values()], 1).cpu()).split([each.num_features for each in sums], 1)
    for (layer, old), total in zip(before.items(), totals, strict=True):
        for name, values in zip(_STATISTICS, total[:2] / total[2] if total[2].all() else old, strict=True):
            layer.get_buffer(name).copy_(values)
    return {
        f"{name}.{key}".lstrip("."): layer.get_buffer(key).to("cpu", copy=True)
        for name, layer in norms.items()
        for key in _STATISTICS
    }


def _statistics(layer: _BatchNorm) -> Tensor:
    return torch.stack([layer.get_buffer(name) for name in _STATISTICS]).double()
