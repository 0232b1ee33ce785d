"""Calls of the task's `step`: one for each micro-batch and turn, with a seed of its own and in the run's precision."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch.utils._pytree import tree_map_only

from raytrain.config import Config
from raytrain.data.feed import Batch
from raytrain.determinism import reseed
from raytrain.errors import InputError
from raytrain.metrics.meter import Scores, scores_of
from raytrain.metrics.outputs import Outputs, Scalar, read_outputs
from raytrain.metrics.set_names import refuse_set_prefixes
from raytrain.optim.kept import Kept
from raytrain.optim.turns import ONLY_TURN, Turn, in_order, step_in_turn
from raytrain.parallel.carry import Carry
from raytrain.parallel.micro_batches import MicroBatch
from raytrain.parallel.reducer import Backward, Reducer
from raytrain.seeds import derive_seed
from raytrain.task import Task

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TaskStep:
    def __init__(self, config: Config, task: Task, reducer: Reducer, turn_names: Sequence[str] = ("",)) -> None:
        self._seed, self.reducer, self.turn_names = config.seed, reducer, list(turn_names)
        self._steps = {name: step_in_turn(task, name) for name in turn_names}
        self._turn_losses = {f"{name}_loss" for name in turn_names}
        self._sets, self._name = {each.name for each in config.data.valid if each.name}, f"{type(task).__name__}.step"
        self._parameters = list(reducer.model.parameters())
        half = _HALF.get(config.train.precision)
        self._autocast = partial(torch.autocast, reducer.group.device.type, half) if half else nullcontext
        self._compiled = bool(config.train.compile)
        self._graphed = _uses_cuda_graphs(config.train.compile)
        self._parts: list[MicroBatch] = []
        self._kept: dict[int, Kept] = defaultdict(partial(Kept, reducer))  # by the identity of a micro-batch
        self._keeps_graph = False  # whether a later turn may need some of the last forward pass's graph
        self.carry = Carry(config.data, reducer.group)
        self._scores: list[Scores] = []
        self.outputs: list[Outputs] = []  # of the last turn's micro-batches; in training, of the last alone

    def train(self, batch: Batch, step: int, backward: Callable[..., None], turn: Turn = ONLY_TURN) -> list[Scores]:
        """Leaves the batch's gradient in the reducer's parameters. `step` counts from the run's start."""
        if turn.name:
            backward = partial(self._backward_in_turn, backward)
        if self._graphed:
            backward = partial(self._backward_and_keep, backward)
        self._begin(batch, turn, training=True)
        with self._named_turn(turn) if turn.name else nullcontext():
            self.reducer.accumulate(batch, self._parts, partial(self._forward, ("train", step), turn), backward)
        return self._scores

    def sit_out(self, batch: Batch, step: int) -> list[Scores]:
        """A training step in which no optimizer has a turn."""
        self.outputs = []
        self.carry.begin(batch, training=True)
        return []

    @torch.no_grad()
    def validate(self, batch: Batch) -> list[Scores]:
        """Every optimizer has a turn."""
        scores = []
        for turn in in_order(self.turn_names):
            self._begin(batch, turn, training=False)
            with self._named_turn(turn) if turn.name else nullcontext():
                for part in self._parts:
                    self._forward(("valid", batch.step), turn, part)
            scores += self._scores
        return scores

    def _begin(self, batch: Batch, turn: Turn, training: bool) -> None:
        self.outputs, self._scores = [], []
        if turn.first:
            self._parts = self.reducer.split(batch)
            self.carry.begin(batch, training)

    @contextmanager
    def _named_turn(self, turn: Turn) -> Iterator[None]:
        """Many a step freezes the other optimizers' parameters. That must not outlast its turn."""
        trained = [parameter.requires_grad for parameter in self._parameters]
        if self._graphed and turn.first:  # only then, as it gives up the memory of all that is kept
            torch.compiler.cudagraph_mark_step_begin()
        # A compiled backward pass that reuses its saved tensors' memory cannot keep its graph for a later turn.
        with aot_config.patch(donated_buffer=False) if self._compiled else nullcontext():
            yield
        for parameter, flag in zip(self._parameters, trained, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
        if turn.last:
            self._kept.clear()

    def _forward(self, key: tuple[str, int], turn: Turn, part: MicroBatch) -> tuple[Tensor, Scalar]:
        group, fields = self.reducer.group, part.fields
        group.beats += 1
        reseed(derive_seed(self._seed, *key, part.slots.start, *filter(None, [turn.name])), group.device)
        if turn.name:
            if "kept" in fields:
                raise InputError('the data has a field named kept, but batch["kept"] is for turns; rename that field')
            fields = {**fields, "kept": self._kept[id(part)].values}
        elif self._graphed:
            torch.compiler.cudagraph_mark_step_begin()
        with self._autocast():
            result = self.carry.call(partial(self.reducer.call, self._steps[turn.name]), fields, part.slots)
        outputs = read_outputs(result, len(part.slots))
        if turn.name and key[0] == "train":
            kept = self._kept[id(part)]
            kept.end_forward(turn.name, outputs.loss, turn.last)
            self._keeps_graph = not turn.last and kept.has_graph
        if not part.slots:
            return outputs.loss, 0.0
        if self._graphed:  # hooks read them after the next replay has taken their memory
            outputs = tree_map_only(Tensor, Tensor.clone, outputs)
        self._scores.append(self._in_turn(scores_of(outputs), turn) if turn.name else scores_of(outputs))
        if self._sets:  # in training too, so that it takes a step and not an epoch to find out
            refuse_set_prefixes(self._scores[-1][0], self._sets, self._name)
        self.outputs = [outputs] if key[0] == "train" else [*self.outputs, outputs]
        return outputs.loss, outputs.weight

    def _in_turn(self, scores: Scores, turn: Turn) -> Scores:
        """Each turn's loss under its name, and the last one's as `loss` too."""
        values, weight = scores
        stats = {name: value for name, value in values.items() if name not in self._turn_losses}
        stats[f"{turn.name}_loss"] = stats["loss"] if turn.last else stats.pop("loss")
        return stats, weight

    def _backward_in_turn(self, backward: Callable[..., None], loss: Tensor, **arguments: Any) -> None:
        """Into this turn's parameters alone. FSDP2 names their gathered twins itself."""
        if self.reducer.parameters:
            backward(loss, **{"inputs": self.reducer.parameters, **arguments}, retain_graph=self._keeps_graph)

    def _backward_and_keep(self, backward: Backward, loss: Tensor, **inputs: Any) -> None:
        """A first gradient is a CUDA graph's own output, which the next micro-batch would overwrite."""
        first = [parameter for parameter in self.reducer.parameters if parameter.grad is None]
        backward(loss, **inputs)
        for parameter in first:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()


def _uses_cuda_graphs(compile: bool | dict[str, Any]) -> bool:
    arguments = compile if isinstance(compile, dict) else {}
    by_name = arguments.get("mode") in ("reduce-overhead", "max-autotune") or arguments.get("backend") == "cudagraphs"
    return by_name or bool((arguments.get("options") or {}).get("triton.cudagraphs"))
