"""Writes the quickstart's data: generated tones in noise, not speech. Each has one of four pitches, its label."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

RATE = 8000
PITCHES = (300, 360, 430, 520)


def tones(records, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(records) % len(PITCHES)
    signals = []
    for label in labels:
        time = np.arange(rng.integers(RATE // 2, RATE)) / RATE
        tone = np.sin(2 * np.pi * PITCHES[label] * rng.uniform(0.97, 1.03) * time + rng.uniform(0, 2 * np.pi))
        signals.append((0.08 * tone + 0.25 * rng.standard_normal(len(time))).astype(np.float32))
    return pa.table({"id": [f"tone{at}" for at in range(records)], "signal": signals, "label": labels})


def generate(folder):
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(tones(200, seed=0), folder / "train.parquet")
    pq.write_table(tones(60, seed=1), folder / "valid.parquet")


if __name__ == "__main__":
    data = Path(__file__).parent / "data"
    generate(data)
    print(f"generated 260 noisy tones of four pitches (synthetic signals, not speech) in {data}")
