"""The run that the fault campaign kills, and how its processes kill themselves at the chosen moments.

raytrain has no fault switches. The task and the hook here report steps, validation and reads, and an audit hook sees
each change to the file system just before it happens.
"""

import json
import os
import signal
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from raytrain import Config, Hook, Task

EPOCHS = 6
STEPS = EPOCHS * 10
_WIDTH = 32
_CHANGES = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"}
_MOMENTS = {"retain": "pruning", "_remove": "pruning", "average_and_score": "averaging", "_work": "save"}


@dataclass(frozen=True)
class Kill:
    """Happens when one process meets `moment` for the `count`-th time at or after `step`."""

    victim: str  # driver, worker or data task; in one process, all are the driver
    moment: str  # step, validation, read, save, pruning or averaging
    step: int
    count: int
    rank: int = 0

    def arm(self, folder: Path, name: str) -> None:
        if not (folder / f"{name}.fired").exists():
            (folder / f"{name}.armed").write_text(json.dumps(asdict(self)))


class Trigger:
    """One for each process. A kill is a file, which the process that carries it out claims by renaming it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.step, self.rank = folder, 0, 0
        self._met: Counter[Path] = Counter()
        self._kills = {path: Kill(**json.loads(path.read_text())) for path in sorted(folder.glob("*.armed"))}
        self._driver = int((folder / "driver.pid").read_text())

    def meet(self, moment: str) -> None:
        for path, kill in self._kills.items():
            due = (kill.moment, kill.rank) == (moment, self.rank) and self.step >= kill.step
            if due and kill.victim in ("driver", self._role()):
                self._met[path] += 1
                if self._met[path] == kill.count:
                    self._fire(path, kill)

    def _role(self) -> str:
        if os.getpid() == self._driver:
            return "driver"
        return "worker" if torch.distributed.is_initialized() else "data task"

    def _fire(self, path: Path, kill: Kill) -> None:
        try:
            os.kill(self._driver, 0)  # a kill would prove nothing in a process that has outlived its driver
            path.rename(path.with_suffix(".fired"))
        except (ProcessLookupError, FileNotFoundError):
            return
        self._kills = {}
        os.kill(self._driver if kill.victim == "driver" else os.getpid(), signal.SIGKILL)


def trigger(folder: str) -> Trigger:
    """Kept on `sys`, because Ray gives a process several copies of this module."""
    triggers = vars(sys).setdefault("fault_triggers", {})
    if folder not in triggers:
        triggers[folder] = Trigger(Path(folder))
    return triggers[folder]


def watch_writes(folder: str) -> None:
    watcher = trigger(folder)

    def audit(event: str, arguments: tuple) -> None:
        if event not in _CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        frame = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "_fire":
            if frame.f_code.co_name in _MOMENTS and frame.f_globals["__name__"].startswith("raytrain."):
                return watcher.meet(_MOMENTS[frame.f_code.co_name])
            frame = frame.f_back

    if not vars(watcher).setdefault("watching", False):
        watcher.watching = True
        sys.addaudithook(audit)


class Tones(Task):
    """Dropout, BatchNorm and random augmentation: each is a way for a resume to go astray."""

    def build_model(self):
        return nn.Sequential(nn.Linear(_WIDTH, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))

    def transform(self, chunk, rng, training):
        trigger(self.options["kills"]).meet("read")
        noise = rng.standard_normal(_WIDTH, dtype=np.float32) * (0.3 if training else 0.0)
        return {**chunk, "speech": chunk["speech"] + noise}

    def step(self, model, batch):
        logits = model(batch["speech"])
        trigger(self.options["kills"]).meet("step" if model.training else "validation")
        accuracy = (logits.argmax(1) == batch["label"]).float().mean()
        return nn.functional.cross_entropy(logits, batch["label"]), {"acc": accuracy}


class Saboteur(Hook):
    def before_run(self, run):
        watch_writes(run.config.options["kills"])
        self.after_train_iter(run)

    def after_train_iter(self, run):
        watcher = trigger(run.config.options["kills"])
        watcher.step, watcher.rank = run.step, run.rank


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, records in (("train", 61), ("valid", 17)):
        labels = np.arange(records) % 3
        tones = [np.sin(np.arange(2 * _WIDTH + 5) * 0.4 * (label + 1)) for label in labels]
        speech = [(tone + 0.5 * rng.standard_normal(len(tone))).astype(np.float32) for tone in tones]
        table = pa.table({"id": [f"{name}{index}" for index in range(records)], "speech": speech, "label": labels})
        pq.write_table(table, folder / f"{name}.parquet")


def configure(data: Path, trial: Path, cluster: dict) -> Config:
    """The trial's folder holds its kills, and the run in `run/`."""
    return Config.from_dict(
        {
            "task": f"{__file__}:Tones",
            "options": {"kills": str(trial)},
            "output": str(trial / "run"),
            "data": {
                "train": str(data / "train.parquet"),
                "valid": str(data / "valid.parquet"),
                "cache": str(data / "cache"),
                "batch_size": 18,
                "chunk": {"length": _WIDTH},
            },
            "train": {
                "epochs": EPOCHS,
                "threads": 1,
                "clip_norm": 1.0,
                "optimizer": {"name": "adamw", "lr": 0.03},
                "scheduler": {"name": "warmuplr", "warmup_steps": 15},
            },
            "checkpoint": {"best": ["valid.loss:min", "valid_ema.acc:max"], "nbest": [2, 3], "every_steps": 4},
            "cluster": {"device": "cpu", "max_failures": 50, **cluster},
            "hooks": [{"name": "ema", "decay": 0.9}, {"name": "jsonl", "interval": 3}, f"{__file__}:Saboteur"],
            "report": False,
        }
    )


def drive(config: Config) -> None:
    """Be the run's driver. Call this in a process of its own."""
    from raytrain import Trainer

    kills = config.options["kills"]
    Path(kills, "driver.pid").write_text(str(os.getpid()))
    watch_writes(kills)
    torch.set_num_threads(1)
    Trainer(config).fit()
