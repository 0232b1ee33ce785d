"""Joins spoken digits into long recordings, each as a pair of files: clean, and with mains hum."""

import argparse
import csv
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

RATE = 8000
CLIPS_PER_RECORDING = 50
# Indices 0-4 are the data set's test split, and are never used.
SPLITS = {"train": range(10, 50), "valid": range(5, 10)}


def join(recordings: Path, out: Path) -> None:
    speakers = {split: clips_by_speaker(recordings, indices) for split, indices in SPLITS.items()}
    if not all(speakers.values()):
        raise SystemExit(f"{recordings} lacks clips such as 7_theo_5.wav and 7_theo_10.wav; give FSDD's recordings/")
    rng = np.random.default_rng(0)
    (out / "audio").mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        rows = [["id", "noisy", "clean"]]
        for speaker, clips in speakers[split].items():
            shuffled = rng.permutation(clips)
            for first in range(0, len(clips), CLIPS_PER_RECORDING):
                name = f"{split}_{speaker}_{first // CLIPS_PER_RECORDING}"
                clean = speech(shuffled[first : first + CLIPS_PER_RECORDING], rng)
                rows.append([name, f"audio/{name}_noisy.wav", f"audio/{name}_clean.wav"])
                soundfile.write(out / rows[-1][1], clean + hum(len(clean), rng), RATE)
                soundfile.write(out / rows[-1][2], clean, RATE)
        with open(out / f"{split}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
        print(f"{out / f'{split}.csv'}: {len(rows) - 1} recordings")


def clips_by_speaker(recordings: Path, indices: range) -> dict[str, list[Path]]:
    clips = defaultdict(list)
    for path in sorted(recordings.glob("*.wav")):
        if (match := re.fullmatch(r"\d_(\w+)_(\d+)", path.stem)) and int(match[2]) in indices:
            clips[match[1]].append(path)
    return clips


def speech(paths: list[Path], rng: np.random.Generator) -> np.ndarray:
    """The clips at one loudness, each followed by a short pause."""
    clips = [soundfile.read(path)[0] for path in paths]
    return np.concatenate([np.pad(0.03 * clip / clip.std(), (0, rng.integers(RATE // 10))) for clip in clips])


def hum(samples: int, rng: np.random.Generator) -> np.ndarray:
    phase = 2 * np.pi * rng.choice([50, 60]) * np.arange(samples) / RATE
    return sum(rng.uniform(0, 0.01) * np.sin(harmonic * phase + rng.uniform(0, 6)) for harmonic in (1, 3, 5, 7))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the recordings folder of the Free Spoken Digit Dataset")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data")
    join(**vars(parser.parse_args()))
