"""The time of one training step: raytrain with its default hooks, beside a bare loop and Lightning.

All train the same MLP with AdamW in one process. The bare loop and Lightning are handed ready tensors; raytrain plans
and reads its batches. The bare loop makes the same check for a non-finite gradient. Start-up is left out.

A machine's speed drifts within seconds. So each contender stops every hundred steps while a bare loop of its own takes
as many, and the ratio is that of their two totals. A bare loop as the contender shows how good the method is.
"""

import argparse
import itertools
import logging
import math
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from benchmarks import harness
from raytrain import Config, Task, Trainer
from raytrain.determinism import reseed
from raytrain.display import show_nothing
from raytrain.seeds import derive_seed

CLASSES = 10
TURN_STEPS = 100


@dataclass
class Work:
    steps: int
    width: int = 64
    hidden: int = 64
    layers: int = 1
    rows: int = 32

    def model(self) -> nn.Module:
        sizes = [self.width, *[self.hidden] * self.layers]
        blocks = [nn.Sequential(nn.Linear(inputs, self.hidden), nn.ReLU()) for inputs in sizes[:-1]]
        return nn.Sequential(*blocks, nn.Linear(self.hidden, CLASSES))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        rng, rows = np.random.default_rng(0), self.steps * self.rows
        return rng.standard_normal((rows, self.width), dtype=np.float32), rng.integers(CLASSES, size=rows)

    def batches(self) -> list[tuple[torch.Tensor, ...]]:
        tensors = (torch.from_numpy(array).split(self.rows) for array in self.arrays())
        return list(zip(*tensors, strict=True))


Loss = Callable[[nn.Module, torch.Tensor, torch.Tensor], torch.Tensor]


def plain_loss(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(inputs), labels)


def bare_steps(work: Work, loss: Loss, seeded: bool = False) -> Iterator[None]:
    model, cpu = work.model(), torch.device("cpu")
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters)
    for step, (inputs, labels) in enumerate(work.batches()):
        if seeded:
            reseed(derive_seed(0, "train", step, 0), cpu)
        optimizer.zero_grad()
        loss(model, inputs, labels).backward()
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([each.grad for each in parameters])))
        if math.isfinite(norm.item()):
            optimizer.step()
        yield


def in_turns(train: Callable[[Work, Loss], None], work: Work) -> tuple[float, float]:
    """Microseconds a step of `train` and of the bare loop, after their first tenth. The loss holds the clock."""
    rival, calls, marks = bare_steps(work, plain_loss), itertools.count(1), []

    def loss(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if next(calls) % TURN_STEPS == 0:
            marks.append(time.perf_counter())
            deque(itertools.islice(rival, TURN_STEPS), 0)
            marks.append(time.perf_counter())
        return plain_loss(model, inputs, labels)

    train(work, loss)
    turns = np.diff(marks[1:]).reshape(-1, 2)[len(marks) // 20 :]
    own, bare = turns.mean(axis=0) / TURN_STEPS * 1e6
    return own, bare


def train_bare(work: Work, loss: Loss, seeded: bool = False) -> None:
    deque(bare_steps(work, loss, seeded), 0)


def train_with_raytrain(work: Work, loss: Loss) -> None:
    class Mlp(Task):
        def build_model(self) -> nn.Module:
            return work.model()

        def step(self, model: Any, batch: dict[str, Any]) -> Any:
            return loss(model, batch["inputs"], batch["label"])

    inputs, labels = work.arrays()
    column = pa.FixedSizeListArray.from_arrays(inputs.ravel(), work.width)
    with tempfile.TemporaryDirectory() as folder:
        values = {
            "task": Mlp,
            "output": f"{folder}/run",
            "data": {
                "train": pa.table({"inputs": column, "label": labels}),
                "batch_size": work.rows,
                "chunk": {"length": work.width},
                "cache": f"{folder}/cache",
            },
            "train": {"epochs": 1},
            "cluster": {"workers": 0, "device": "cpu"},
        }
        Trainer(Config.from_dict(values), show=show_nothing).train()


def train_with_lightning(work: Work, loss: Loss) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: Any, _: int) -> torch.Tensor:
            self.log("loss", value := loss(self.model, *batch))
            return value

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder)
        trainer.fit(Module(), torch.utils.data.DataLoader(work.batches(), batch_size=None))


def measure(steps: int, rounds: int, with_lightning: bool) -> dict[str, list[tuple[float, float]]]:
    torch.set_num_threads(1)
    contenders: dict[str, Callable[[Work, Loss], None]] = {
        "another bare loop": train_bare,
        "a bare loop that seeds as raytrain does": partial(train_bare, seeded=True),
        "raytrain": train_with_raytrain,
    }
    if with_lightning:
        contenders["Lightning"] = train_with_lightning
    races = {name: partial(in_turns, train, Work(steps)) for name, train in contenders.items()}
    return harness.interleave(races, rounds)


def show(steps: int, samples: dict[str, list[tuple[float, float]]]) -> None:
    rows = []
    for name, pairs in samples.items():
        own, bare = np.transpose(pairs)
        low, middle, high = np.percentile(own / bare, [0, 50, 100])
        times = [harness.number(np.median(each)) for each in (own, bare)]
        rows.append([name, *times, f"{middle:.2f}x", f"{low:.2f} to {high:.2f}"])
    print(f"\nMicroseconds a step over {steps:,} steps (lower is better; {len(pairs)} rounds)")
    print(harness.table(["", "median", "its bare loop", "ratio", "range"], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.steps < 2 * TURN_STEPS:
        parser.error(f"--steps must be {2 * TURN_STEPS} or more")
    print(harness.machine())
    peers = harness.has_peers()
    for steps, rounds, lightning in (
        (arguments.steps, arguments.rounds, peers),
        (10 * arguments.steps, arguments.rounds, False),
    ):
        show(steps, harness.call(measure, steps, rounds, lightning, peers=peers))


if __name__ == "__main__":
    main()
