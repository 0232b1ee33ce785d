"""BatchNorm's statistics, measured for averaged weights: the mean of the epochs' statistics does not fit them."""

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
_COUNTER = "num_batches_tracked"


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    """The layers that have running statistics, by each start that their keys have in a state dict."""
    return {
        f"{plain_name(name)}.".lstrip("."): module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, _BatchNorm) and module.track_running_stats
    }


def learnt_between(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> set[str]:
    """The layers that counted batches from one state dict to the other. A hook may have frozen the rest."""
    counters = (key for key in later if key.endswith(_COUNTER))
    return {key.removesuffix(_COUNTER) for key in counters if int(later[key]) != int(earlier.get(key, 0))}


def measure_statistics(norms: Mapping[str, _BatchNorm], step: TaskStep, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """The mean of the forward passes' statistics, by the keys of a state dict. It spoils the model's buffers.

    All workers call this together, and each pass counts by its size. A layer that no pass reached in training mode
    and with finite values is left out.
    """
    # The rows are the mean, the variance and the size.
    sums = {layer: _statistics(layer).new_zeros(3, layer.num_features) for layer in norms.values()}
    has_rows = False

    def forget(layer: _BatchNorm, inputs: Any) -> None:
        if layer.training:  # else the task's step has frozen it
            layer.reset_running_stats()

    def add(layer: _BatchNorm, inputs: Any, output: Tensor) -> None:
        if layer.training and has_rows:  # under FSDP2, a worker without rows runs a filler
            found = _statistics(layer)
            terms = torch.cat([found, torch.ones_like(found[:1])])
            sums[layer] += terms.where(found.isfinite().all(), 0) * output.numel()

    with ExitStack() as restore:
        for layer in sums:
            restore.enter_context(layer.register_forward_pre_hook(forget))
            restore.enter_context(layer.register_forward_hook(add))
            restore.callback(setattr, layer, "momentum", layer.momentum)
            layer.momentum = 1.0
        for batch in batches:
            has_rows = bool(batch.slots)
            step.validate(batch)
    joined = step.reducer.group.sum(torch.cat([*sums.values()], 1).cpu())
    totals = dict(zip(sums, joined.split([layer.num_features for layer in sums], 1), strict=True))
    return {
        start + name: (totals[layer][at] / totals[layer][2]).to(layer.get_buffer(name).dtype)
        for start, layer in norms.items()
        for at, name in enumerate(_STATISTICS)
        if totals[layer][2].all()
    }


def _statistics(layer: _BatchNorm) -> Tensor:
    return torch.stack([layer.get_buffer(name) for name in _STATISTICS]).double()
