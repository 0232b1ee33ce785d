import pytest
import torch

from raytrain.hooks import periodic_average
from raytrain.store.folder import RunFolder
from tests.kills import Killed, train
from tests.toy import toy_config, weights

SETTINGS = {
    "train.threads": 1,
    "hooks": [{"name": "periodic_average", "every": 3}],
    "train.epochs": 7,
    "data.epoch_steps": 2,
}


def test_every_third_epoch_has_the_average_of_the_best_so_far(tmp_path):
    train(toy_config(tmp_path, {**SETTINGS, "checkpoint.keep": "all", "checkpoint.every_epochs": 2}))
    run = tmp_path / "run"
    saved = [line for line in RunFolder(run).read_history() if line.get("saved", True)]
    assert [line["epoch"] for line in saved] == [2, 3, 4, 6, 7]
    assert len(list(run.glob("*best.till*"))) == 2
    for till in (3, 6):
        best = sorted((line["valid"]["loss"], line["epoch"]) for line in saved if line["epoch"] <= till)[:2]
        mean = sum(weights(run / f"{epoch}epoch.pth")["head.weight"] for _, epoch in best) / 2
        torch.testing.assert_close(weights(run / f"valid.loss.ave_2best.till{till}epoch.pth")["head.weight"], mean)


def test_a_kill_while_averaging_does_not_lose_that_average(tmp_path, monkeypatch):
    def die(*args, **kwargs):
        raise Killed

    config = toy_config(tmp_path, {**SETTINGS, "train.epochs": 3})
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(periodic_average, "average_run", die)
        train(config)
    train(config)
    assert (tmp_path / "run/valid.loss.ave_2best.till3epoch.pth").exists()
