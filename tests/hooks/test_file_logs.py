import json

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from raytrain import Trainer
from raytrain.display import show_nothing
from raytrain.store.folder import RunFolder
from tests.kills import KillAt, Killed, train, train_with_kills
from tests.toy import toy_config

SETTINGS = {
    "train.threads": 1,
    "hooks": [{"name": "jsonl", "interval": 2}, {"name": "tensorboard", "interval": 2}],
    "train.epochs": 2,
}
# A checkpoint every 5 steps, windows of 2 and epochs of 8: the kills fall before, on and between all of them.
KILLS = [3, 7, 9, 11, 15]


def json_lines(config):
    lines = map(json.loads, RunFolder(config.output).read_bytes("logs/metrics.jsonl").splitlines())
    return [(line["kind"], line["step"], line["train.loss"], line.get("valid.acc")) for line in lines]


def scalars(config, scratch):
    """Every event in the files, as TensorBoard's reader gives them before it drops any repeat."""
    folder, found = RunFolder(config.output).root / "logs/tensorboard", {}
    for name in folder.names():
        (scratch / name).write_bytes((folder / name).read_bytes())
        for event in LegacyEventFileLoader(str(scratch / name)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return {tag: found[tag] for tag in ("train/loss", "epoch/train.loss", "valid/acc", "lr")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    config = toy_config(tmp_path_factory.mktemp("unbroken"), SETTINGS)
    train(config)
    return config


def test_both_logs_hold_each_window_and_each_epoch_of_the_history(unbroken, tmp_path):
    history, lines, tags = RunFolder(unbroken.output).read_history(), json_lines(unbroken), scalars(unbroken, tmp_path)
    epochs = [("epoch", line["step"], line["train"]["loss"], line["valid"]["acc"]) for line in history]
    assert [line for line in lines if line[0] == "epoch"] == epochs
    windows = [(step, pytest.approx(loss)) for kind, step, loss, _ in lines if kind == "step"]
    assert [step for step, _ in windows] == list(range(2, 17, 2))
    assert tags["train/loss"] == windows
    assert tags["valid/acc"] == [(step, pytest.approx(accuracy)) for _, step, _, accuracy in epochs]


@pytest.mark.parametrize("sudden", [True, False], ids=["unflushed", "flushed"])
@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_kills_leave_no_gap_and_no_repeat(unbroken, tmp_path, request, storage, sudden):
    output = f"{tmp_path}/run" if storage == "disk" else str(request.getfixturevalue("s3") / "run")
    config = toy_config(tmp_path, {**SETTINGS, "checkpoint.every_steps": 5}, output=output)
    train_with_kills(config, KILLS if storage == "disk" else KILLS[1::2], sudden)
    assert json_lines(config) == json_lines(unbroken)
    assert scalars(config, tmp_path) == scalars(unbroken, tmp_path)


def test_a_run_that_starts_anew_does_not_add_to_the_old_logs(unbroken, tmp_path):
    config = toy_config(tmp_path, SETTINGS)
    train(config.override({"seed": 1}))
    Trainer(config, overwrite=True, show=show_nothing).train()
    assert json_lines(config) == json_lines(unbroken)
    assert scalars(config, tmp_path) == scalars(unbroken, tmp_path)


def test_a_log_that_was_deleted_or_torn_goes_on_from_the_checkpoint(unbroken, tmp_path):
    config = toy_config(tmp_path, SETTINGS)
    with pytest.raises(Killed):
        train(config, KillAt(9))
    (tmp_path / "run/logs/metrics.jsonl").unlink()
    with pytest.raises(Killed):
        train(config, KillAt(13, sudden=False))
    with open(tmp_path / "run/logs/metrics.jsonl", "a") as log:
        log.write('{"kind": "st')
    train(config)
    assert json_lines(config) == [line for line in json_lines(unbroken) if line[1] > 8]
