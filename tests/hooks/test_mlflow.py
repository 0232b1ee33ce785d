import os
from pathlib import Path

import pytest

from raytrain import InputError
from raytrain.store.folder import RunFolder
from tests.kills import KillAt, Killed, train, train_with_kills
from tests.toy import toy_config

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("mlflow"))
        uri = f"sqlite:///{os.getcwd()}/mlflow.db"
        yield uri, pytest.importorskip("mlflow").MlflowClient(uri)


def logging_config(tmp_path, uri):
    hook = {"name": "mlflow", "tracking_uri": uri, "experiment": tmp_path.name, "interval": 2}
    return toy_config(tmp_path, {"hooks": [hook], "train.threads": 1, "train.epochs": 2, "checkpoint.every_steps": 5})


def logged(client, experiment, key):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run, sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def test_a_run_that_is_killed_stays_one_mlflow_run_with_each_step_once(store, tmp_path):
    uri, client = store
    config = logging_config(tmp_path, uri)
    train_with_kills(config, [3, 9, 13], sudden=False)
    run, windows = logged(client, tmp_path.name, "train.loss")
    assert [step for step, _ in windows] == list(range(2, 17, 2))
    assert (run.info.status, run.data.params["train.optimizer.lr"]) == ("FINISHED", "0.01")
    history = RunFolder(config.output).read_history()
    assert logged(client, tmp_path.name, "valid.acc")[1] == [(line["step"], line["valid"]["acc"]) for line in history]


def test_what_the_store_refused_before_a_kill_is_sent_after_it(store, tmp_path, monkeypatch):
    uri, client = store
    config, shown, log_batch = logging_config(tmp_path, uri), [], type(client).log_batch

    def refuse_metrics(self, run_id, metrics=(), **more):
        if metrics:
            raise OSError("the store is down")
        log_batch(self, run_id, **more)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(type(client), "log_batch", refuse_metrics)
        train(config, KillAt(11, sudden=False), show=shown.append)
    assert sum("the store is down" in getattr(event, "text", "") for event in shown) == 1
    assert logged(client, tmp_path.name, "train.loss")[1] == []
    train(config)
    assert [step for step, _ in logged(client, tmp_path.name, "train.loss")[1]] == list(range(2, 17, 2))


@pytest.mark.parametrize("gone", ["run", "store"])
def test_a_resume_begins_a_new_mlflow_run_if_the_old_one_is_gone(store, tmp_path, gone):
    uri, client = store
    config = logging_config(tmp_path, uri)
    with pytest.raises(Killed):
        train(config, KillAt(13, sudden=False))
    old = logged(client, tmp_path.name, "train.loss")[0].info.run_id
    client.delete_run(old)
    for file in Path(config.output).rglob("events.jsonl") if gone == "store" else ():
        file.write_text(file.read_text().replace(old, "0" * 32))
    train(config)
    new, windows = logged(client, tmp_path.name, "train.loss")
    assert new.info.run_id != old
    assert [step for step, _ in windows if step > 10] == [12, 14, 16]  # the checkpoint may hold earlier ones unsent


def test_a_store_that_cannot_be_used_is_named_before_training(store, tmp_path):
    with pytest.raises(InputError, match="mlflow cannot log to nonsense://store"):
        train(logging_config(tmp_path, "nonsense://store"))
