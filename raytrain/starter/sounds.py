"""Recordings to learn from that need no download: four kinds of tone, each buried in noise."""

import io

import numpy as np
import soundfile

RATE = 8000
RECORDS = {"train": 96, "valid": 48}
KINDS = ("hum", "beeps", "siren", "chirps")


def generated_data() -> dict[str, bytes]:
    """Audio files and their manifests, by their paths. They are the same every time."""
    rng = np.random.default_rng(0)
    contents = {}
    for split, records in RECORDS.items():
        lines = ["id,speech,label"]
        for number in range(records):
            name, kind = f"{split}{number:03}", KINDS[number % len(KINDS)]
            wav = io.BytesIO()
            soundfile.write(wav, _recording(kind, rng), RATE, format="WAV", subtype="PCM_16")
            contents[f"audio/{name}.wav"] = wav.getvalue()
            lines.append(f"{name},audio/{name}.wav,{kind}")
        contents[f"{split}.csv"] = "\n".join([*lines, ""]).encode()
    return contents


def _recording(kind: str, rng: np.random.Generator) -> np.ndarray:
    time = np.arange(rng.integers(2 * RATE, 5 * RATE)) / RATE
    cycle = (time * rng.uniform(3, 6) + rng.random()) % 1
    bend = {"siren": 0.2 * np.sin(2 * np.pi * cycle), "chirps": 0.6 * (cycle - 0.5)}.get(kind, np.zeros_like(time))
    phase = 2 * np.pi * np.cumsum(rng.uniform(350, 600) * (1 + bend)) / RATE
    tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3))
    gate = cycle < 0.5 if kind == "beeps" else 1.0
    return 0.05 * (tone * gate + rng.uniform(1, 4) * rng.standard_normal(len(time)))
