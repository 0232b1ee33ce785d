"""A copy of a model's trained weights that follows them, for the hooks that average over steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.model.names import plain_name
from raytrain.parallel.dtensors import is_dtensor, local_shard, shard_like


class RunningWeights:
    """Of the trained parameters and the running statistics, in `least` or a wider type, and sharded as the model is.

    Other buffers are left out: they are counters, or masks whose infinities would turn into NaN.
    """

    def __init__(self, model: nn.Module, least: torch.dtype) -> None:
        statistics = [name for name, _ in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for name in [*(name for name, _ in model.named_parameters()), *statistics]:
            module, _, attribute = name.rpartition(".")
            self._places[plain_name(name)] = model.get_submodule(module), attribute
        self._least = least
        self.averages: dict[str, Tensor] = {}
        self.add_thawed()

    def load(self, state: Mapping[str, Any]) -> None:
        known = {name: self.weight(name) for name in state if name in self._places}
        self.averages = {
            name: shard_like(state[name], like).to(like.device, copy=not is_dtensor(like))
            for name, like in known.items()
        }

    def add_thawed(self) -> None:
        """Until then, a frozen parameter is its own average."""
        if len(self.averages) == len(self._places):
            return
        for name in self._places:
            weight = self.weight(name)
            if name not in self.averages and (weight.requires_grad or not isinstance(weight, nn.Parameter)):
                self.averages[name] = weight.detach().to(torch.promote_types(weight.dtype, self._least), copy=True)

    @torch.no_grad()
    def follow(self, share: float) -> None:
        """Move each average this share of the way to its weight."""
        averages = list(map(local_shard, self.averages.values()))
        weights = [each.to(like.dtype) for each, like in zip(self.own_shards(), averages, strict=True)]
        torch._foreach_lerp_(averages, weights, share)

    def weight(self, name: str) -> Tensor:
        """Looked up each time, because sharding and modules themselves replace their tensors."""
        return getattr(*self._places[name])

    def own_shards(self) -> list[Tensor]:
        """Of the model's weights, in the order of `averages`."""
        return [local_shard(self.weight(name)) for name in self.averages]
