"""A user's project on disk: a task in several files, and a hook through which a test steers a run from outside."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from tests.ray_cluster import wait_until
from tests.toy import toy_table

FILES = {
    "task.py": '''
import os, time
import torch
from layers import WIDTH
from raytrain import Hook, Task


class Mine(Task):
    def build_model(self):
        from nets.small import build  # a module that the driver has not imported when it sends the job

        return build(WIDTH)

    def step(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch["speech"]), batch["label"])


class Dawdle(Hook):
    """From `step` on, says so and slows down, for as long as the file `flag` exists."""

    def __init__(self, step, flag):
        self.step, self.flag = step, flag

    def after_train_iter(self, run):
        if run.step >= self.step and os.path.exists(self.flag):
            print(f"dawdling at step {run.step} as {run.rank} of {run.world_size} in process {os.getpid()}")
            time.sleep(1)
''',
    "layers.py": "WIDTH = 16\n",
    "nets/__init__.py": "",
    "nets/small.py": """
from torch import nn


def build(width):
    return nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
""",
}


def write_project(folder, flag, **keys):
    """Twelve exact epochs of 8 steps. While `flag` exists, they take a second each from step 11 on."""
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    pq.write_table(toy_table(33, 0), folder / "train.parquet")
    pq.write_table(toy_table(7, 1), folder / "valid.parquet")
    data = {"train": "train.parquet", "valid": "valid.parquet", "batch_size": 12, "micro_batch_size": 3}
    config = {
        "task": "task.py:Mine",
        "output": "exp",
        "data": {**data, "chunk": {"length": 16}},
        "train": {"epochs": 12, "exact": True},
        "checkpoint": {"nbest": [2]},
        "hooks": [{"name": "task.py:Dawdle", "step": 11, "flag": str(flag)}],
        "report": False,
        **keys,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


@dataclass
class Command:
    """A process in a group of its own, as a shell starts one, with its output in files."""

    process: subprocess.Popen
    folder: Path

    @classmethod
    def start(cls, folder, environment, *arguments):
        with open(folder / "out.txt", "w") as out, open(folder / "err.txt", "w") as err:
            options = {"cwd": folder, "env": environment, "stdout": out, "stderr": err, "start_new_session": True}
            return cls(subprocess.Popen([sys.executable, *arguments], **options), folder)

    @property
    def out(self):
        return (self.folder / "out.txt").read_text()

    @property
    def err(self):
        return (self.folder / "err.txt").read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.out + self.err or self.process.poll() is not None)
        assert text in self.out + self.err, self.err

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


def read_json(path):
    return json.loads(Path(path).read_text())
