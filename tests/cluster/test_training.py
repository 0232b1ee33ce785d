"""Whole runs on real Ray Train, on the cluster that the tests share."""

import json
import os
import threading
from collections import Counter
from pathlib import Path

import pytest

from raytrain import InputError, RunError, Trainer, evaluate
from raytrain.store.folder import RunFolder
from tests.cluster.probes import AtStep, Events, Signing, Unlucky, Watcher
from tests.ray_cluster import CPUS, wait_until
from tests.toy import NoisyToy, same_bits, toy_config, weights
from tests.whole_job import whole_job_config

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_cluster")]

EXACT = {"train.exact": True, "data.micro_batch_size": 2, "options": {"dropout": 0.2}, "checkpoint.every_steps": 3}


def restarts(config):
    return [event["reason"] for event in RunFolder(config.output).read_events() if event["kind"] == "restart"]


def assert_all_is_free():
    import ray

    assert ray.is_initialized()
    wait_until(lambda: ray.available_resources().get("CPU") == CPUS, 30)


def test_one_and_three_workers_see_the_same_batches_and_scores(tmp_path, capfd):
    seen, histories = {}, {}
    for workers in (0, 1, 3):
        config = toy_config(tmp_path / str(workers), {"cluster.workers": workers, "train.epochs": 2}, task=NoisyToy)
        events = Events()
        histories[workers] = Trainer(config, [Watcher()], show=events).fit().history
        seen[workers] = events.global_batches()
        assert sum(line.startswith("epoch") for line in events.lines()) == 2
        assert_all_is_free()
    assert seen[0] == seen[1] == seen[3]
    assert sum(len(rows) for (epoch, phase, _), rows in seen[3].items() if (epoch, phase) == (2, "valid")) == 21
    for one, three in zip(histories[1], histories[3], strict=True):
        assert three["valid"] == pytest.approx(one["valid"], rel=1e-4)
    out, err = capfd.readouterr()
    prints = ["[worker 1] run 1 of rank 1", "[worker 2] run 1 of rank 2", *["run 1 of rank 0"] * 3]
    assert (sorted(out.splitlines()), err) == (prints, "")


def test_a_lost_data_task_and_a_lost_worker_are_retried_to_the_same_bits(tmp_path, capfd):
    unbroken = Trainer(toy_config(tmp_path / "whole", EXACT, task=Unlucky), show=Events()).fit()
    trouble = {"action": "die", "at": "r5", "flag": str(tmp_path / "task")}
    config = toy_config(tmp_path / "broken", {**EXACT, "options.trouble": trouble, "cluster.workers": 2}, task=Unlucky)
    events = Events()
    result = Trainer(config, [Watcher(), AtStep(13, 1, "die once", tmp_path / "worker")], show=events).fit()
    assert result.history == unbroken.history
    assert same_bits(weights(result.weights), weights(unbroken.weights))
    first, second = restarts(config)
    assert (first.startswith("a data task of worker"), second) == (True, "worker 1 was lost")
    assert [line for line in events.lines() if "retry" in line] == [f"{first}; retry 1 of 3", f"{second}; retry 2 of 3"]
    out, err = capfd.readouterr()
    assert (out.count("run 1 of rank 0"), "run 2" in out, err) == (2, False, "")
    assert_all_is_free()


@pytest.mark.slow
def test_a_retry_that_falls_back_from_a_damaged_checkpoint_says_so_once(tmp_path):
    unbroken = Trainer(toy_config(tmp_path / "whole", EXACT), show=Events()).fit()
    config, events = toy_config(tmp_path / "broken", {**EXACT, "cluster.workers": 1}), Events()
    result = Trainer(config, [AtStep(13, 0, "damage", tmp_path / "flag")], show=events).fit()
    (said,) = [line for line in events.lines() if "damaged" in line]
    assert "step12 is damaged" in said and said.endswith("at step 9")
    assert same_bits(weights(result.weights), weights(unbroken.weights))


def test_lengths_sides_statistics_optimizers_and_set_scores_survive_ray_and_a_kill_to_the_bit(tmp_path):
    search = {"checkpoint.search.report_on": "other", "hooks": ["step_average"]}
    unbroken = Trainer(whole_job_config(tmp_path / "here", search), show=Events()).fit()
    config = whole_job_config(tmp_path / "ray", search | {"cluster.workers": 2})
    result = Trainer(config, [AtStep(11, 1, "die once", tmp_path / "flag")], show=Events()).fit()
    assert restarts(config) == ["worker 1 was lost"]
    assert result.history == unbroken.history
    assert same_bits(weights(result.weights), weights(unbroken.weights))
    found, expected = (Path(run.output, "valid.clean.wer.search.json").read_text() for run in (result, unbroken))
    assert found == expected
    (mean, scores), expected = ([each.scores for each in run.averages.values()] for run in (result, unbroken))
    assert [mean, scores] == expected and {"wer", "clean.wer", "other.wer", "clean.loss"} <= scores.keys()

    (tmp_path / "ray" / "train.parquet").unlink()
    assert evaluate(result.output, overrides=["cluster.workers=2"]) == scores
    assert evaluate(result.output, data=tmp_path / "ray" / "other.parquet")["wer"] == scores["other.wer"]
    assert_all_is_free()


def test_the_workers_that_trained_score_the_averages(tmp_path, capfd):
    config = toy_config(tmp_path, {"cluster.workers": 2, "train.epochs": 2}, task=Signing)
    result = Trainer(config, show=Events()).fit()
    builds = [line.split()[-1] for line in capfd.readouterr().out.splitlines()]
    assert sorted(Counter(builds).values()) == [2, 2] and str(os.getpid()) not in builds
    assert result.averages["valid.loss.ave_2best"].scores == pytest.approx(evaluate(result.output), rel=1e-6)
    assert_all_is_free()


def test_a_hook_that_raises_on_one_worker_ends_the_run_and_is_shown_once(tmp_path, capfd):
    config, events = toy_config(tmp_path, {"cluster.workers": 2}), Events()
    with pytest.raises(RunError) as caught:
        Trainer(config, [AtStep(2, 1, "raise")], show=events).fit()
    lines = str(caught.value).splitlines()
    assert lines[0] == "worker 1 failed:"
    assert "probes.py" in lines[2] and "in after_train_iter" in lines[2]
    assert lines[-1] == "ZeroDivisionError: the hook's own mistake"
    assert "mistake" not in "".join([*events.lines(), *capfd.readouterr()])
    assert restarts(config) == []
    assert json.loads((tmp_path / "run" / "result.json").read_text())["status"] == "failed"
    assert_all_is_free()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cluster.workers": 5}, "needs 5 workers with 1 CPU each, but the cluster has 4 CPU.*cluster.workers=4"),
        ({"cluster.workers": 1, "cluster.device": "gpu"}, "0 GPU.*cluster.device=cpu"),
        ({"cluster.workers": [2, 9], "cluster.resources_per_worker": {"HPU": 1}}, "2 workers with 1 CPU and 1 HPU"),
    ],
)
def test_a_request_that_can_never_fit_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        Trainer(toy_config(tmp_path, keys), show=Events()).fit()


def test_a_hook_that_cannot_travel_is_explained(tmp_path):
    hook = Watcher()
    hook.lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to the workers.*lock.*before_run"):
        Trainer(toy_config(tmp_path, {"cluster.workers": 1}), [hook], show=Events()).fit()


def test_a_busy_cluster_is_waited_for_aloud_and_the_wait_can_be_interrupted(tmp_path):
    import ray

    taken = ray.util.placement_group([{"CPU": CPUS}])
    assert taken.wait(30)
    events = Events()
    trainer = Trainer(toy_config(tmp_path, {"cluster.workers": 1}), show=events)
    assert not trainer.train(lambda: "waiting for room for 1 worker with 1 CPU" in events.lines())
    ray.util.remove_placement_group(taken)
    assert_all_is_free()


@pytest.mark.slow
def test_a_stuck_worker_is_named_with_the_line_that_it_is_at(tmp_path):
    config = toy_config(tmp_path, {"cluster.workers": 2, "cluster.stuck_seconds": 8})
    with pytest.raises(RunError, match=r"(?s)^worker 1 is stuck.*stuck_seconds.*time.sleep\(3600\)"):
        Trainer(config, [AtStep(2, 1, "hang")], show=Events()).fit()
    assert_all_is_free()


@pytest.mark.slow
def test_retries_end_at_max_failures(tmp_path):
    config = toy_config(tmp_path, {"cluster.workers": 1, "cluster.max_failures": 1})
    with pytest.raises(RunError, match=r"worker 0 was lost, and cluster.max_failures \(1\).*ray.log"):
        Trainer(config, [AtStep(2, 0, "die")], show=Events()).fit()
    assert restarts(config) == ["worker 0 was lost"]
    assert "died" in (tmp_path / "run" / "logs" / "ray.log").read_text()
    assert_all_is_free()


@pytest.mark.slow
def test_an_input_error_in_a_data_task_stays_one(tmp_path):
    keys = {"cluster.workers": 1, "options.trouble": {"action": "refuse", "at": "r5"}}
    config = toy_config(tmp_path, keys, task=Unlucky)
    with pytest.raises(InputError, match="this record will not do"):
        Trainer(config, show=Events()).fit()
    assert restarts(config) == []
