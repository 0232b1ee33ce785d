"""A small task and its data, for tests that train."""

import copy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from raytrain import Config, Hook, Task, Trainer
from raytrain.display import show_nothing

WIDTH = 16


class Net(nn.Module):
    def __init__(self, hidden=8, dropout=0.0, batchnorm=False):
        super().__init__()
        norm = nn.BatchNorm1d(hidden) if batchnorm else nn.Identity()
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, hidden), nn.Sequential(norm, nn.Tanh(), nn.Dropout(dropout))])
        self.head = nn.Linear(hidden, 2)

    def forward(self, speech):
        for block in self.blocks:
            speech = block(speech)
        return self.head(speech)


class Toy(Task):
    """Options: hidden, dropout, batchnorm."""

    def build_model(self):
        return Net(**self.options)

    def step(self, model, batch):
        logits = model(batch["speech"])
        accuracy = (logits.argmax(1) == batch["label"]).float().mean()
        return nn.functional.cross_entropy(logits, batch["label"]), {"acc": accuracy}


class NoisyToy(Toy):
    def transform(self, chunk, rng, training):
        return {**chunk, "speech": chunk["speech"] + 0.1 * rng.standard_normal(WIDTH, dtype=np.float32)}


class StepWatch(Hook):
    """`reached` serves as the `interrupted` of `Trainer.train`. With `phase`, `at` counts that phase's steps."""

    def __init__(self, at, phase=None):
        self.at, self.phase, self.seen = at, phase, False

    def after_train_iter(self, run):
        self.seen |= self.phase is None and run.step == self.at

    def after_val_iter(self, run):
        self.seen |= run.cursor.phase == self.phase and run.epoch_step == self.at

    def reached(self):
        return self.seen


class Recorder(Hook):
    """Keeps this worker's share of each training batch."""

    def __init__(self):
        self.batches = []

    def before_train_iter(self, run):
        self.batches.append({name: copy.deepcopy(value) for name, value in run.batch.items()})


def toy_table(records, seed):
    """Records of three chunks each, whose mean tells their label."""
    rng = np.random.default_rng(seed)
    labels = np.arange(records) % 2
    speech = [(rng.standard_normal(2 * WIDTH + 3) + label - 0.5).astype(np.float32) for label in labels]
    return pa.table({"id": [f"r{at}" for at in range(records)], "speech": speech, "label": labels})


def toy_config(folder, overrides=None, **more):
    """In process, 3 epochs of 8 steps of 12 rows, and 21 validation chunks. Overrides are dotted keys."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, records, seed in (("train", 33, 0), ("valid", 7, 1)):
        if not (folder / f"{name}.parquet").exists():
            pq.write_table(toy_table(records, seed), folder / f"{name}.parquet")
    values = {
        "task": f"{__file__}:Toy",
        "output": str(folder / "run"),
        "data": {
            "train": str(folder / "train.parquet"),
            "valid": str(folder / "valid.parquet"),
            "batch_size": 12,
            "chunk": {"length": WIDTH},
        },
        "train": {"epochs": 3, "optimizer": {"name": "adamw", "lr": 1e-2}},
        "checkpoint": {"nbest": [2]},
        "cluster": {"workers": 0, "device": "cpu"},
        "report": False,
    }
    return Config.from_dict(values, {**(overrides or {}), **more})


def weights(path):
    return torch.load(path, weights_only=True)


def same_bits(first, second):
    """Of two state dicts."""
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def fit(config, *hooks, **options):
    return Trainer(config, hooks, show=options.pop("show", show_nothing), **options).fit()


def final_weights(result):
    return weights(f"{result.output}/latest.pth")
