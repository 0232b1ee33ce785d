"""Seconds from launch to the first step, on one worker and a new Ray, against a bare Ray Train and Ray Data script."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import add_sizes, compare, interleave, machine, seconds

# Both write the time of their first finished step to $STAMP.
BARE = """
import os, time
import numpy as np, ray, ray.train, ray.train.torch, torch


def train(stamp=os.environ["STAMP"]):
    model = ray.train.torch.prepare_model(torch.nn.Linear(16000, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in enumerate(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=16)):
        model(batch["speech"].float()).square().mean().backward()
        optimizer.step()
        if step == 0:
            with open(stamp, "w") as file:
                file.write(str(time.time()))


ray.init("local", include_dashboard=False)
data = ray.data.read_parquet("train.parquet").map_batches(lambda batch: {"speech": np.stack(batch["speech"])})
ray.train.torch.TorchTrainer(
    lambda: train(),
    datasets={"train": data},
    scaling_config=ray.train.ScalingConfig(num_workers=1),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("bare")),
).fit()
"""
TASK = """
import os, time
import torch
from raytrain import Hook, Task


class Tiny(Task):
    def build_model(self):
        return torch.nn.Linear(16000, 1)

    def step(self, model, batch):
        return model(batch["speech"]).square().mean()


class Stamp(Hook):
    def after_train_iter(self, run):
        if run.step == 1:
            with open(os.environ["STAMP"], "w") as file:
                file.write(str(time.time()))
"""
CONFIG = """
task: tiny.py:Tiny
output: exp
data: {train: train.parquet, batch_size: 16, chunk: {length: 16000}}
train: {epochs: 1}
cluster: {workers: 1, device: cpu}
hooks: [{name: "tiny.py:Stamp"}]
report: false
"""
RAYTRAIN = ("-m", "raytrain")
RECORDS = 400


def write_records(path: Path, records: int) -> None:
    speech = list(np.random.default_rng(0).standard_normal((records, 16000), dtype=np.float32))
    pq.write_table(pa.table({"id": list(map(str, range(records))), "speech": speech}), path, row_group_size=100)


def run(folder: Path, *arguments: str, status: int = 0) -> None:
    """With a home of its own, whose empty ray_bootstrap_config.yaml keeps stock Ray from asking who its cloud is."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(folder),
        "XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder),  # indexing counts, every time
        "STAMP": str(folder / "stamp"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(f"{arguments} ended with status {done.returncode}:\n{done.stderr[-4000:]}")


def first_step(folder: Path, *arguments: str) -> float:
    (folder / "stamp").unlink(missing_ok=True)
    launched = time.time()
    run(folder, *arguments)
    return float((folder / "stamp").read_text()) - launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sizes(parser, rounds=2)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = {"bare.py": BARE, "tiny.py": TASK, "tiny.yaml": CONFIG, "ray_bootstrap_config.yaml": "{}"}
        for name, text in files.items():
            (folder / name).write_text(text)
        commands = {
            "python -c pass": partial(run, folder, "-c", "pass"),
            "raytrain --help": partial(run, folder, *RAYTRAIN, "--help"),
            "a config error": partial(run, folder, *RAYTRAIN, "train", "tiny.yaml", "-o", "train.epoks=1", status=2),
        }
        answers = interleave({name: partial(seconds, command) for name, command in commands.items()}, 9, warm_up=1)
        compare("Seconds to answer", answers, against="python -c pass")
        launches = {
            "raytrain": partial(first_step, folder, *RAYTRAIN, "train", "tiny.yaml", "--overwrite"),
            "bare Ray": partial(first_step, folder, "bare.py"),
        }
        for times in options.times:
            write_records(folder / "train.parquet", RECORDS * times)
            title = f"Seconds from launch to the first step, {RECORDS * times:,} records of a second"
            compare(title, interleave(launches, options.rounds), against="bare Ray")


if __name__ == "__main__":
    main()
