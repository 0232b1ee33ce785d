import json
import runpy
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile

import raytrain
from tests.toy import fit

EXAMPLE = Path(__file__).parents[2] / "examples/asr"
join = runpy.run_path(str(EXAMPLE / "join.py"))["join"]


def column(file, name):
    return [json.loads(line)[name] for line in Path(file).read_text().splitlines()]


def test_it_learns_tones_and_its_wer_is_jiwers_on_hypotheses_made_without_labels(tmp_path):
    for digit in range(10):
        for index in (5, 6, 10, 11, 12, 49):
            tone = np.sin(np.arange(1200) * 0.3 * 1.25**digit) * np.hanning(1200)
            soundfile.write(tmp_path / f"{digit}_a_{index}.wav", tone, 8000)
        (tmp_path / f"{digit}_a_0.wav").write_text("of the test split, and not audio")
    join(tmp_path, data := tmp_path / "data")
    overrides = {
        "output": tmp_path / "run",
        "data.train": data / "train.jsonl",
        "data.valid.0.path": data / "clean.jsonl",
        "data.valid.1.path": data / "noisy.jsonl",
        "data.batch_length": "3s",
        "options.channels": 32,
        "train.epochs": 8,
        "train.optimizer.lr": 1e-2,
        "train.scheduler": None,
        "checkpoint.search.evaluations": 8,
        "cluster": {"workers": 0, "device": "cpu"},
        "report": False,
    }
    result = fit(raytrain.Config.load(EXAMPLE / "asr.yaml", overrides))
    scores = result.averages["valid.wer.search"].scores
    assert scores["clean.wer"] < 0.3 < result.history[0]["valid"]["clean.wer"]
    first = raytrain.predict(result.output, data / "clean", tmp_path / "first", "1epoch.pth")
    last = raytrain.predict(result.output, data / "noisy", tmp_path / "last")
    for file, name, expected in ((first, "clean", result.history[0]["valid"]), (last, "noisy", scores)):
        assert jiwer.wer(column(data / f"{name}.jsonl", "text"), column(file, "hypothesis")) == expected[f"{name}.wer"]


def test_its_edit_distance_is_jiwers():
    edits, rng = runpy.run_path(str(EXAMPLE / "asr.py"))["edits"], np.random.default_rng(0)
    for _ in range(100):
        reference, hypothesis = (list(rng.choice(list("abc"), rng.integers(least, 8))) for least in (1, 0))
        wer = jiwer.wer(" ".join(reference), " ".join(hypothesis))
        assert edits(reference, hypothesis) == round(wer * len(reference))


def test_a_folder_without_clips_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="lacks clips"):
        join(tmp_path, tmp_path / "data")
