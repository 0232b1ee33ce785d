"""Speech enhancement: a recurrent network masks the noisy spectrum, and is trained for SI-SNR."""

import numpy as np
import torch
from torch import nn

from raytrain import Task

FRAME, HOP = 256, 128


class Masker(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        bins = FRAME // 2 + 1
        self.encoder = nn.Sequential(nn.Linear(bins, hidden), nn.ReLU())
        self.rnn = nn.GRU(hidden, hidden // 2, batch_first=True, bidirectional=True)
        self.mask = nn.Sequential(nn.Linear(hidden, bins), nn.Sigmoid())
        self.register_buffer("window", torch.hann_window(FRAME), persistent=False)

    def forward(self, noisy):  # (rows, samples) -> (rows, samples)
        spectrum = torch.stft(noisy, FRAME, HOP, window=self.window, return_complex=True)
        level = spectrum.abs().mT
        states, _ = self.rnn(self.encoder((level / (level.mean((1, 2), keepdim=True) + 1e-8)).log1p()))
        return torch.istft(spectrum * self.mask(states).mT, FRAME, HOP, window=self.window, length=noisy.shape[1])


def si_snr(estimate, clean):
    """Scale-invariant signal-to-noise ratio of each row, in dB."""
    estimate, clean = estimate - estimate.mean(1, keepdim=True), clean - clean.mean(1, keepdim=True)
    target = clean * (estimate * clean).sum(1, keepdim=True) / (clean.square().sum(1, keepdim=True) + 1e-8)
    return 10 * torch.log10((target.square().sum(1) + 1e-8) / ((estimate - target).square().sum(1) + 1e-8))


class Enhance(Task):
    def build_model(self):
        return Masker(self.options["hidden"])

    def transform(self, chunk, rng, training):
        """Adds noise of a random colour and level. It is new in each epoch of training, and fixed in validation."""
        clean = chunk["clean"]
        spectrum = np.fft.rfft(rng.standard_normal(len(clean)))
        noise = np.fft.irfft(spectrum * np.linspace(0.02, 1, len(spectrum)) ** -rng.uniform(0, 1), len(clean))
        gain = clean.std() / noise.std() * 10 ** (-rng.uniform(*self.options["snr"]) / 20)
        return {"noisy": chunk["noisy"] + gain * noise, "clean": clean}

    def step(self, model, batch):
        before, after = si_snr(batch["noisy"], batch["clean"]), si_snr(model(batch["noisy"]), batch["clean"])
        return -after.mean(), {"si_snr_gain": (after - before).mean()}
