"""Spoken digits: a small log-mel CNN. A clip's label is the first character of its id, as in 7_jackson_32.wav."""

import numpy as np
import torch
from torch import nn

from raytrain import Task

RATE, FFT, HOP, MELS = 8000, 256, 100, 32


def mel_filters():
    """Triangles spaced evenly on the mel scale, one row each."""
    edges = 700 * (10 ** torch.linspace(0, np.log10(1 + RATE / 2 / 700), MELS + 2) - 1)
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.linspace(0, RATE / 2, FFT // 2 + 1)
    return torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)


class Net(nn.Module):
    """Padding is masked in every layer, so a clip's score does not depend on the rest of its batch."""

    def __init__(self, channels=64, dropout=0.1):
        super().__init__()
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("filters", mel_filters(), persistent=False)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(inputs, channels, 5, padding=2 * dilation, dilation=dilation, bias=False),
                nn.BatchNorm1d(channels),
                nn.ReLU(),
            )
            for inputs, dilation in [(MELS, 1), (channels, 1), (channels, 2), (channels, 2)]
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * channels, 10))

    def forward(self, speech, speech_lengths):
        spectrum = torch.stft(speech, FFT, HOP, window=self.window, pad_mode="constant", return_complex=True)
        power = self.filters @ (spectrum.real.square() + spectrum.imag.square())
        mask = (torch.arange(power.shape[2], device=speech.device) * HOP < speech_lengths[:, None])[:, None]
        loudest = (power * mask).amax((1, 2), keepdim=True) + 1e-12
        hidden = (power / loudest + 1e-6).log() / 4 + 2
        if self.training:
            hidden = hidden * random_gaps(hidden, 1, 6) * random_gaps(hidden, 2, 6)
        for layer in self.layers:
            hidden = layer(hidden * mask)
        hidden = hidden * mask
        return self.head(torch.cat([hidden.sum(2) / mask.sum(2), hidden.amax(2)], 1))


def random_gaps(features, axis, widest):
    """A mask that blanks one stretch of each row, along frequency (axis 1) or time (axis 2)."""
    rows, size = len(features), features.shape[axis]
    start, width = torch.randint(size, (rows, 1)), torch.randint(widest, (rows, 1))
    keep = (torch.arange(size) < start) | (torch.arange(size) >= start + width)
    return keep.unsqueeze(3 - axis).to(features.device)


class Digits(Task, name="digits"):
    def build_model(self):
        return Net(**self.options)

    def transform(self, chunk, rng, training):
        return {**chunk, "label": int(chunk["utt_id"][0])}

    def step(self, model, batch):
        logits = model(batch["speech"], batch["speech_lengths"])
        loss = nn.functional.cross_entropy(logits, batch["label"], label_smoothing=0.1 if model.training else 0.0)
        return loss, {"acc": (logits.argmax(1) == batch["label"]).float().mean()}
