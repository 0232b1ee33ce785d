import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from raytrain import Config, Trainer
from raytrain.display import show_nothing

EXAMPLE = Path(__file__).parents[2] / "examples/enhance"
join = runpy.run_path(str(EXAMPLE / "join.py"))["join"]


def test_it_learns_from_joined_clips_and_never_opens_the_test_split(tmp_path):
    for digit in range(10):
        for index in (5, 10, 11, 49):
            tone = np.sin(np.arange(4000) * (0.5 + digit / 50)) * np.hanning(4000)
            soundfile.write(tmp_path / f"{digit}_a_{index}.wav", 0.3 * tone, 8000)
        for index in range(5):
            (tmp_path / f"{digit}_a_{index}.wav").write_text("not audio, so opening it fails")
    join(tmp_path, tmp_path / "data")
    overrides = {
        "output": tmp_path / "run",
        "data.train": tmp_path / "data/train.csv",
        "data.valid": tmp_path / "data/valid.csv",
        "data.batch_size": 2,
        "options.hidden": 16,
        "train.epochs": 3,
        "train.scheduler": None,
        "cluster": {"workers": 0, "device": "cpu"},
        "report": False,
    }
    result = Trainer(Config.load(EXAMPLE / "enhance.yaml", overrides), show=show_nothing).fit()
    assert result.averages["valid.si_snr_gain.ave_3best"].scores["si_snr_gain"] > 3


def test_a_folder_without_clips_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="lacks clips"):
        join(tmp_path, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_si_snr_is_the_ratio_of_powers_at_any_scale():
    si_snr = runpy.run_path(str(EXAMPLE / "enhance.py"))["si_snr"]
    clean, noise = torch.tensor([[1.0, -1, 1, -1]]), torch.tensor([[0.1, 0.1, -0.1, -0.1]])
    assert si_snr(7 * (clean + noise), clean).item() == pytest.approx(20)
