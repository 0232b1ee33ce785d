"""Tell four pitches apart, from short chunks of a tone in noise."""

import torch
from torch import nn

from raytrain import Task


class Net(nn.Module):
    def __init__(self, bins, hidden):
        super().__init__()
        self.bins = bins
        self.layers = nn.Sequential(nn.Linear(bins, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 4))

    def forward(self, signal):
        return self.layers(torch.fft.rfft(signal).abs()[:, : self.bins] / 4 - 1)


class Tones(Task):
    def build_model(self):
        return Net(**self.options)

    def step(self, model, batch):
        logits = model(batch["signal"])
        accuracy = (logits.argmax(1) == batch["label"]).float().mean()
        return nn.functional.cross_entropy(logits, batch["label"]), {"acc": accuracy}
