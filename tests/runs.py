"""Run folders made the way the loop makes them, from given scores and without training."""

import torch

from raytrain.config.criterion import Criterion
from raytrain.config.train import CheckpointConfig
from raytrain.nbest.retention import retain
from raytrain.store.folder import RunFolder
from raytrain.store.names import epoch_file
from raytrain.store.weights import load_weights


class ScriptedRun:
    """Each epoch's weights are one number, by default the epoch's."""

    def __init__(self, root, best=("valid.loss:min",), **settings):
        self.folder, self.history = RunFolder(root), []
        self.config = CheckpointConfig(best=list(best), **settings)
        self.criteria = [Criterion.parse(text) for text in best]
        self.folder.write_config({"checkpoint": self.config.model_dump()})

    def epochs(self, weights=None, **scores):
        for index, values in enumerate(zip(*scores.values(), strict=True)):
            valid = {stat: value for stat, value in zip(scores, values, strict=True) if value is not None}
            self.epoch({"valid": valid}, weights and weights[index])
        return self

    def epoch(self, line, weight=None):
        epoch = len(self.history) + 1
        self.history.append({"epoch": epoch, "step": epoch, "train": {"loss": 1 / epoch}, **line})
        weight = torch.tensor([float(weight or epoch)])
        self.folder.save_weights(epoch_file(epoch), {"w": weight})
        if "valid_ema" in line:
            self.folder.save_weights(epoch_file(epoch, "ema"), {"w": -weight})
        self.folder.write_history(self.history)
        self.folder.commit({"history": self.history}, {"epoch": epoch, "step": epoch})
        retain(self.folder, self.history, self.criteria, self.config)

    def resume(self):
        self.folder = RunFolder(self.folder.root)
        self.history = self.folder.newest_checkpoint().load()["history"]
        self.folder.write_history(self.history)
        retain(self.folder, self.history, self.criteria, self.config)

    def weight(self, name):
        return load_weights(self.folder.root / name)["w"].item()

    def epoch_files(self):
        return [
            name.removesuffix(".pth").replace("epoch", "") for name in self.folder.root.names() if name[0].isdigit()
        ]
