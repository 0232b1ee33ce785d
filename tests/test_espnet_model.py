"""ESPnet's own model, config and data directory, in the peers' environment."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".peers/bin/python"
RATE = 8000

# Trains by raytrain's command. The rest is ESPnet's own way to load a model for inference, made strict.
SCRIPT = """
import json
import soundfile, torch
from raytrain.cli import main

try:
    main(["train", "train_enh.yaml", "-o", "cluster.workers=0", "-o", "report=false", "-o", "optim_conf.lr=5e-3"])
except SystemExit as exit:
    assert not exit.code

from espnet2.tasks.enh import EnhancementTask

model, _ = EnhancementTask.build_model_from_file("train_enh.yaml")
model.load_state_dict(torch.load("exp/enh/valid.loss.ave.pth", weights_only=True), strict=True)

def chunks(name):
    paths = [line.split()[1] for line in open(f"dump/raw/valid/{name}.scp")]
    waves = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in paths]
    return torch.cat([wave.unfold(0, 4000, 2000) for wave in waves])

loss, _, _ = model.eval()(speech_mix=chunks("wav"), speech_ref1=chunks("spk1"))
print(json.dumps({"loss": loss.item()}))
"""


def write_data_directory(folder, name, records, rng):
    """Tones in noise, listed by paths from the recipe's folder as ESPnet's recipes list them."""
    directory = folder / "dump/raw" / name
    directory.mkdir(parents=True)
    for at in range(records):
        clean = 0.3 * np.sin(2 * np.pi * rng.uniform(100, 400) * np.arange(RATE) / RATE)
        for scp, wave in {"spk1": clean, "wav": clean + 0.1 * rng.standard_normal(RATE)}.items():
            soundfile.write(directory / f"{scp}_{at}.wav", wave, RATE)
            with open(directory / f"{scp}.scp", "a") as file:
                file.write(f"utt{at:02d} dump/raw/{name}/{scp}_{at}.wav\n")


def without_downloads(folder):
    """ESPnet imports g2p_en, which fetches two NLTK archives unless they exist. Enhancement reads neither."""
    for name in ("taggers/averaged_perceptron_tagger", "taggers/averaged_perceptron_tagger_eng", "corpora/cmudict"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        zipfile.ZipFile(folder / f"{name}.zip", "w").close()
    return {**os.environ, "NLTK_DATA": str(folder)}


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON.exists(), reason="needs .peers, which benchmarks/install-peers makes")
def test_espnets_enhancement_model_trains_unchanged_and_takes_the_average_back_strictly(tmp_path):
    shutil.copytree(
        ROOT / "examples/espnet", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("exp", "dump")
    )
    rng = np.random.default_rng(0)
    write_data_directory(tmp_path, "train", 24, rng)
    write_data_directory(tmp_path, "valid", 3, rng)
    environment = without_downloads(tmp_path / "nltk")
    done = subprocess.run([PYTHON, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    history = [json.loads(line) for line in (tmp_path / "exp/enh/history.jsonl").read_text().splitlines()]
    assert history[-1]["valid"]["loss"] < history[0]["valid"]["loss"] - 1  # a gain of more than 1 dB of SI-SNR
    reported = json.loads((tmp_path / "exp/enh/result.json").read_text())["averages"]["valid.loss.ave_2best"]
    assert json.loads(done.stdout.splitlines()[-1])["loss"] == pytest.approx(reported["scores"]["loss"], abs=1e-3)
