"""Tells kinds of sound apart. To train on your own recordings, list them in data/*.csv and name their labels in
config.yaml; for another job, change the model and `step`.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain import Task


class Classifier(nn.Module):
    """A plain PyTorch model. Every .pth file of a run is its state dict."""

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, channels, 5, stride=2),
            nn.GroupNorm(1, channels),
            nn.GELU(),
            nn.Conv2d(channels, 2 * channels, 5, stride=2),
            nn.GroupNorm(1, 2 * channels),
            nn.GELU(),
        )
        self.head = nn.Linear(2 * channels, classes)

    def forward(self, speech: torch.Tensor) -> torch.Tensor:  # (rows, samples) -> (rows, classes)
        window = torch.hann_window(256, device=speech.device)
        spectrum = torch.stft(speech, 256, hop_length=128, window=window, return_complex=True).abs().log1p()
        centred = spectrum - spectrum.mean((1, 2), keepdim=True)
        return self.head(self.layers(centred[:, None]).mean(3).amax(2))


class Sounds(Task):
    """`self.options` is the `options` section of config.yaml."""

    def build_model(self) -> nn.Module:
        """The only method that a task must have."""
        return Classifier(len(self.options["labels"]), self.options["channels"])

    def transform(self, chunk: dict[str, Any], rng: np.random.Generator, training: bool) -> dict[str, Any]:
        """Runs on each chunk as it is read. `chunk` has the manifest's columns, with audio as a float32 array."""
        speech = chunk["speech"]
        if training:
            # Random numbers come from `rng`, so that a resumed run draws the same ones.
            speech = speech * rng.uniform(0.7, 1.3)
        if "label" not in chunk:  # new recordings, for `raytrain predict`
            return {"speech": speech}
        return {"speech": speech, "label": self.options["labels"].index(chunk["label"])}

    def step(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        """One batch, in training or validation. It holds what `transform` returned, as tensors on the device."""
        logits = model(batch["speech"])
        loss = nn.functional.cross_entropy(logits, batch["label"])
        accuracy = (logits.argmax(1) == batch["label"]).float().mean()
        # Each stat is logged as train.<name> and valid.<name>, and can rank the epochs: valid.acc:max.
        return loss, {"acc": accuracy}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        """For `raytrain predict`: a value for each recording of the batch, which is whole here, and padded."""
        rows = zip(batch["speech"], batch["speech_lengths"], strict=True)
        return {"label": [self.options["labels"][model(row[None, :length]).argmax()] for row, length in rows]}
