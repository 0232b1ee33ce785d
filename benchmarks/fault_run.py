"""The tasks that the fault campaign trains, and how its processes kill themselves at the chosen moments.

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
import torch
from torch import nn

from raytrain import Config, Hook, Task

_FRAME = 8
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


class Classifier(nn.Module):
    """Takes rows of any length."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Linear(_FRAME, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 3)

    def forward(self, speech, state=0.0):
        frames = speech.unfold(1, _FRAME, _FRAME)
        state = 0.5 * state + self.frames(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).mean(1)
        return self.head(state), state


class Tones(Task):
    """Dropout, BatchNorm, random augmentation and a carried state: each is a way for a resume to go astray."""

    def build_model(self):
        return Classifier()

    def transform(self, chunk, rng, training):
        trigger(self.options["kills"]).meet("read")
        noise = rng.standard_normal(len(chunk["speech"]), dtype=np.float32) * (0.3 if training else 0.0)
        return {**chunk, "speech": chunk["speech"] + noise}

    def step(self, model, batch):
        carry = batch.get("carry", {})
        logits, carry["state"] = model(batch["speech"], carry.get("state", 0.0))
        return self.score(model, logits, batch)

    def score(self, model, logits, batch):
        trigger(self.options["kills"]).meet("step" if model.training else "validation")
        accuracy = (logits.argmax(1) == batch["label"]).float().mean()
        return nn.functional.cross_entropy(logits, batch["label"]), {"acc": accuracy}


class Adversarial(Tones):
    """Two turns that share a forward pass, so a kill may fall between the two updates of a step."""

    def build_model(self):
        return nn.ModuleDict({"classifier": Classifier(), "critic": nn.Linear(16, 1)})

    def step(self, model, batch, optimizer):
        kept = batch["kept"]
        if "state" not in kept:
            kept["logits"], kept["state"] = model.classifier(batch["speech"])
        loss, stats = self.score(model, kept["logits"], batch)
        fake, real = model.critic(kept["state"]), model.critic(torch.rand_like(kept["state"]))
        if optimizer == "critic":
            return (real - 1).square().mean() + fake.square().mean()
        return loss + 0.1 * (fake - 1).square().mean(), stats


class Saboteur(Hook):
    def before_run(self, run):
        watch_writes(run.config.options["kills"])
        self.after_train_iter(run)

    def after_train_iter(self, run):
        watcher = trigger(run.config.options["kills"])
        watcher.step, watcher.rank = run.step, run.rank


def drive(config: Config) -> None:
    """Be the run's driver. Call this in a process of its own."""
    from raytrain import Trainer

    kills = config.options["kills"]
    Path(kills, "driver.pid").write_text(str(os.getpid()))
    watch_writes(kills)
    torch.set_num_threads(1)
    Trainer(config).fit()
