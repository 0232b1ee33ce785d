"""An exponential moving average of the weights, validated, saved and ranked beside the model's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import nn

from raytrain.config.arguments import validated
from raytrain.config.section import matching
from raytrain.hooks.running_weights import RunningWeights
from raytrain.loop.hook import Hook, Priority
from raytrain.parallel.dtensors import local_shard

if TYPE_CHECKING:
    from raytrain.loop.run import Run


class EMA(Hook):
    """After every `every` steps, `average = decay * average + (1 - decay) * weights`, from the starting weights on.

    Its scores are `valid_ema.*` and its files `{N}epoch.ema.pth`. `warmup` caps the decay of the n-th update at
    (1 + n) / (10 + n). Trained parameters and running statistics are averaged, in 32 bits at least.
    """

    priority: int = Priority.HIGH
    replicated = True
    loads_shards = True

    @validated
    def __init__(
        self,
        decay: Annotated[float, Field(ge=0, lt=1)] = 0.999,
        every: PositiveInt = 1,
        warmup: bool = False,
        variant: Annotated[str, matching(r"\w+", "a word such as ema_slow")] = "ema",
    ) -> None:
        self.decay, self.every, self.warmup, self.variant = decay, every, warmup, variant
        self._weights = RunningWeights(nn.Module(), torch.float32)  # empty, until `before_run` has the model

    def state_dict(self) -> dict[str, Any]:
        return dict(self._weights.averages)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights.load(state)

    def before_run(self, run: Run) -> None:
        self._weights = RunningWeights(run.model, torch.float32)

    def before_train_epoch(self, run: Run) -> None:
        self._weights.add_thawed()

    def after_train_iter(self, run: Run) -> None:
        updates, rest = divmod(run.step, self.every)
        if rest == 0:
            decay = min(self.decay, (1 + updates) / (10 + updates)) if self.warmup else self.decay
            self._weights.follow(1 - decay)

    @contextmanager
    def swapped(self, run: Run) -> Iterator[None]:
        weights, averages = self._weights, self._weights.averages
        with torch.no_grad():
            # Each worker has running statistics of its own, and the main worker's are the ones that are saved.
            statistics = [each for name, each in averages.items() if not isinstance(weights.weight(name), nn.Parameter)]
            run.process_group.copy_from_main(statistics)
            own = [weight.clone() for weight in weights.own_shards()]
            torch._foreach_copy_(weights.own_shards(), list(map(local_shard, averages.values())))
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(weights.own_shards(), own)
