"""Between the DTensors of a sharded model and what files hold. Plain tensors pass through.

DTensors are told by their methods, because importing their class takes most of a second.
"""

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.model.build import load_plain, plain_weights
from raytrain.store.slices import Sharded, bounds


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if type(tensor) is not Tensor and hasattr(tensor, "to_local") else tensor


def map_leaves(state: Any, change: Callable[[Any, str], Any], path: str = "") -> Any:
    """`state` with `change(leaf, path)` in place of each value inside its dicts, lists, tuples and deques."""
    if type(state) in (list, tuple):
        return type(state)(map_leaves(item, change, f"{path}/{at}") for at, item in enumerate(state))
    if isinstance(state, dict | deque):
        state = copy(state)  # which keeps its type and attributes, such as a Counter's or a state dict's
        for key in list(state if isinstance(state, dict) else range(len(state))):
            state[key] = map_leaves(state[key], change, f"{path}/{key}")
        return state
    return change(state, path)


def split_axis(tensor: Any) -> int | None:
    """The axis of a DTensor that is laid out as FSDP2's are: cut along the mesh's last dimension, and else copied."""
    from torch.distributed.tensor import Shard

    *others, last = tensor.placements
    return last.dim % tensor.ndim if type(last) is Shard and all(each.is_replicate() for each in others) else None


def shard_like(value: Any, like: Any) -> Any:
    """This worker's shard of `value` if `like` is a DTensor of its shape, else all of `value`."""
    if not (is_dtensor(like) and isinstance(value, Tensor | Sharded) and value.shape == like.shape):
        return value.whole() if isinstance(value, Sharded) else value
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh = like.device_mesh
    if (axis := split_axis(like)) is None:
        return distribute_tensor(shard_like(value, None), mesh, like.placements, src_data_rank=None).clone()
    start, stop = bounds(like.shape[axis], mesh.shape[-1], mesh.get_coordinate()[-1])
    own = value.narrow(axis, start, stop - start).detach()
    own = own.to(mesh.device_type, copy=isinstance(value, Tensor), memory_format=torch.contiguous_format).contiguous()
    return DTensor.from_local(own, mesh, like.placements, shape=like.shape, stride=like.stride())


def shards_like(state: Any, like: Any) -> Any:
    """`shard_like` for all that `state` holds."""
    return map_leaves(state, lambda value, _: shard_like(value, like))


@dataclass
class ModelState:
    """The model's entry in a checkpoint, under plain names however the model is compiled."""

    model: nn.Module

    def state_dict(self) -> dict[str, Any]:
        return plain_weights(self.model)

    def load_state_dict(self, weights: dict[str, Any]) -> None:
        own, shards = plain_weights(self.model), copy(weights)
        for key, value in weights.items():
            shards[key] = shards_like(value, own.get(key))
        load_plain(self.model, shards)
