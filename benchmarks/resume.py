"""What resuming and saving cost: a resume late in an epoch beside an early one, and a save's stall beside a copy."""

import argparse
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from benchmarks import harness
from raytrain import Config, Hook, Priority, Task, Trainer
from raytrain.display import show_nothing
from raytrain.store.atomic import write_atomic

WIDTH, BATCH, CHUNKS_A_RECORD = 256, 32, 16


class Regression(Task):
    def build_model(self):
        hidden = self.options["hidden"]
        return nn.Sequential(
            nn.Linear(WIDTH, hidden), *(nn.Linear(hidden, hidden) for _ in range(self.options["more"]))
        )

    def step(self, model, batch):
        return model(batch["speech"]).square().mean()


class Clock(Hook):
    step, first = 0, 0.0

    def after_train_iter(self, run):
        self.step, self.first = run.step, self.first or time.perf_counter()


class Saves(Hook):
    """After each step, times a bare copy of the state and a blocking write of it, then asks the loop for a save."""

    priority = Priority.LOWEST

    def __init__(self):
        self.milliseconds = {"raytrain's save": [], "a copy of the state": [], "torch.save and fsync": []}
        self.bytes, self._asked = 0, 0.0

    def after_train_iter(self, run):
        run.writer.wait()  # saves are minutes apart in a real run
        state = [*run.model.state_dict().values(), *(t for s in run.optimizer.state.values() for t in s.values())]
        self.bytes, copies = sum(tensor.nbytes for tensor in state), []
        blocking = partial(write_atomic, run.folder.root / "blocking.pt", partial(torch.save, state))
        self._note("torch.save and fsync", harness.seconds(blocking))
        self._note("a copy of the state", harness.seconds(lambda: copies.extend(tensor.clone() for tensor in state)))
        copies.clear()
        run.save()
        self._asked = time.perf_counter()

    def after_checkpoint(self, run):
        if self._asked:
            self._note("raytrain's save", time.perf_counter() - self._asked)
        self._asked = 0.0

    def _note(self, name, seconds):
        self.milliseconds[name].append(1000 * seconds)


def configure(folder: Path, name: str, options: dict, train: dict) -> Config:
    data = {"train": str(folder / "train.parquet"), "cache": str(folder / "cache"), "batch_size": BATCH}
    return Config.from_dict(
        {
            "task": Regression,
            "options": options,
            "output": str(folder / name),
            "data": {**data, "chunk": {"length": WIDTH, "shift_ratio": 1.0}},
            "train": train,
            "cluster": {"workers": 0, "device": "cpu"},
        }
    )


def write_data(path: Path, steps: int) -> None:
    records, length = steps * BATCH // CHUNKS_A_RECORD, WIDTH * CHUNKS_A_RECORD
    samples = np.random.default_rng(0).standard_normal(records * length, dtype=np.float32)
    speech = pa.ListArray.from_arrays(np.arange(records + 1, dtype=np.int32) * length, samples)
    table = pa.table({"id": [str(index) for index in range(records)], "speech": speech})
    pq.write_table(table, path, row_group_size=200, use_dictionary=False)


def train_until(folder: Path, name: str, step: int) -> float:
    """Returns the milliseconds from the call to the end of its first step."""
    clock, start = Clock(), time.perf_counter()
    config = configure(folder, name, {"hidden": 4, "more": 0}, {"epochs": 1, "threads": 1})
    Trainer(config, [clock], show=show_nothing).train(lambda: clock.step >= step)
    if clock.step != step:
        raise SystemExit(f"expected to stop at step {step}, and stopped at {clock.step}")
    return 1000 * (clock.first - start)


def resume(folder: Path, step: int) -> float:
    shutil.rmtree(folder / "resumed", ignore_errors=True)
    shutil.copytree(folder / f"at{step}", folder / "resumed")
    return train_until(folder, "resumed", step + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="in the epoch that is resumed")
    parser.add_argument("--layers", type=int, default=24, help="of 4 MB each, in the model that is saved")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(harness.machine())
    with tempfile.TemporaryDirectory(prefix="raytrain-resume-") as scratch:
        folder = Path(scratch)
        write_data(folder / "train.parquet", arguments.steps)
        points = {f"at {percent}%": arguments.steps * percent // 100 for percent in (1, 99)}
        for step in points.values():
            train_until(folder, f"at{step}", step)
        contenders = {name: partial(resume, folder, step) for name, step in points.items()}
        samples = harness.interleave(contenders, arguments.rounds, warm_up=1)
        title = f"Milliseconds from a resume to its first step, in an epoch of {arguments.steps:,} steps"
        harness.compare(title, samples, against="at 1%")

        saves = Saves()
        config = configure(folder, "saved", {"hidden": 1024, "more": arguments.layers}, {"steps": arguments.rounds + 1})
        Trainer(config, [saves], show=show_nothing).train()
        samples = {name: values[1:] for name, values in saves.milliseconds.items()}
        title = f"Milliseconds that the loop stands still for {saves.bytes / 1e6:.0f} MB of state"
        harness.compare(title, samples, against="a copy of the state")


if __name__ == "__main__":
    main()
