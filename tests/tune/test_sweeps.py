"""Whole sweeps, on the shared cluster of 4 CPUs."""

import json
from collections import Counter
from itertools import pairwise

import pytest
import torch

from raytrain import Config, InputError, Interrupted, RunError, evaluate, sweep
from raytrain.cli import main
from raytrain.config.yaml_text import dump_yaml
from raytrain.display import show_nothing
from raytrain.tune.base import Base
from tests.ray_cluster import CPUS, wait_until
from tests.sweep_tasks import LR, diary, sweep_config, tracker_of, train_trial
from tests.toy import same_bits, weights
from tests.whole_job import whole_job_config

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(400)]


def all_is_free():
    import ray

    groups = ray.util.placement_group_table().values()
    return ray.available_resources().get("CPU") == CPUS and all(group["state"] == "REMOVED" for group in groups)


def recorded(folder):
    return json.loads((folder / "result.json").read_text())


def test_asha_saves_work_and_stopped_trials_free_their_room_and_are_averaged(tmp_path, capsys):
    section = {
        "space": {LR: {"grid": [3e-2, 1e-4, 1e-5, 1e-6]}},
        "scheduler": {"name": "asha", "grace_period": 2},
        "concurrency": 1,
        "soup": True,
    }
    changes = {"sweep": section, "train.epochs": 4, "checkpoint.best": ["valid.loss:min", "valid.acc:max"]}
    file, root = tmp_path / "sweep.yaml", tmp_path / "sweep"
    file.write_text(dump_yaml(sweep_config(tmp_path, changes | {"report": True}).to_dict()))

    def command(*more):
        with pytest.raises(SystemExit) as stop:
            main(["sweep", str(file), *more])
        return stop.value.code, *capsys.readouterr()

    status, out, err = command()
    assert status == 0, err
    result = recorded(root)
    assert [(trial["status"], trial["epochs"]) for trial in result["trials"]] == [
        ("finished", 4),
        *[("stopped", 2)] * 3,
    ]
    assert Counter(line["trial"] for line in diary(tmp_path)) == {
        f"trial_00{n}": 4 if n == 1 else 2 for n in range(1, 5)
    }
    wait_until(all_is_free, 60)

    stopped = root / "trial_002"
    first, second = weights(stopped / "1epoch.pth"), weights(stopped / "2epoch.pth")
    for name in ("valid.loss.ave.pth", "valid.acc.ave.pth"):
        torch.testing.assert_close(weights(stopped / name), {key: (first[key] + second[key]) / 2 for key in first})
    assert recorded(stopped)["steps"] == 16

    assert result["best"]["trial"] == "trial_001" and result["best"]["params"] == {LR: 3e-2}
    assert same_bits(weights(root / "valid.loss.ave.pth"), weights(root / "trial_001" / "valid.loss.ave.pth"))
    assert evaluate(root)["loss"] == pytest.approx(result["best"]["score"])
    assert evaluate(root, result["soup"]["weights"])["loss"] == pytest.approx(result["soup"]["score"])
    assert result["soup"]["score"] <= result["best"]["score"]
    assert Config.load(root / "best.yaml").train.optimizer.lr == 3e-2
    assert out.splitlines()[1].startswith("trial_001") and str(root / "valid.loss.ave.pth") in out
    assert "trial_004  epoch 2" in err and "ray" not in err.replace(str(tmp_path), "").lower()
    assert (root / "report.html").exists() and not (root / ".tune").exists()

    assert command()[:2] == (0, out)
    status, _, err = command("-o", "seed=1", "-o", f"sweep.space.{LR}={{grid: [0.1]}}")
    assert status == 2 and "seed: was 0, is 1" in err and f"sweep.space.{LR}: was" in err
    assert len(diary(tmp_path)) == 10 and recorded(root) == result


def test_pbt_copies_weights_and_history_and_changes_the_rate(tmp_path):
    scheduler = {"name": "pbt", "perturbation_interval": 2, "resample_probability": 0}
    config = sweep_config(tmp_path, {"train.epochs": 4, "task": "moody"})  # a name that only this process knows
    space = {LR: {"grid": [3e-2, 1e-7]}}
    result = sweep(config, space, scheduler=scheduler, concurrency=1, show=show_nothing)

    weak = result.trials[1]
    assert [(copy["trial"], copy["epoch"]) for copy in weak.copies] == [("trial_001", 2)]
    epochs = {(line["trial"], line["epoch"]): line for line in diary(tmp_path)}
    donor, before, after = epochs["trial_001", 2], epochs["trial_002", 2], epochs["trial_002", 3]
    assert after["before"] == donor["after"] != before["after"]
    assert after["lr"] == pytest.approx(3e-2 * 0.8) == weak.params[LR]
    assert epochs["trial_001", 3]["lr"] == 3e-2
    assert len({line["pid"] for line in epochs.values()}) == 1

    root = tmp_path / "sweep"
    histories = [(root / name / "history.jsonl").read_text().splitlines() for name in ("trial_001", "trial_002")]
    assert histories[0][:2] == histories[1][:2] and histories[0][2] != histories[1][2]
    assert [(trial.status, trial.epochs) for trial in result.trials] == [("finished", 4)] * 2
    assert Config.load(root / "trial_002" / "config.yaml").train.optimizer.lr == weak.params[LR]
    assert evaluate(root / "trial_002")["loss"] == pytest.approx(weak.score)


def test_pbt_by_a_named_sets_score_changes_the_rate_of_a_named_optimizer(tmp_path):
    diarist = {"name": "tests.sweep_tasks:Diary", "file": str(tmp_path / "diary")}
    config = whole_job_config(tmp_path, {"hooks": [diarist], "checkpoint.best": "valid.loss:min", "report": True})
    space = {"train.optimizers.body.lr": {"grid": [0.1, 1e-7]}}
    scheduler = {"name": "pbt", "perturbation_interval": 2, "resample_probability": 0}
    options = {"by": "valid.clean.wer:min", "soup": True, "concurrency": 1, "show": show_nothing}
    result = sweep(config, space, scheduler=scheduler, **options)

    rates = [line["rates"] for line in diary(tmp_path) if line["trial"] == "trial_002"]
    assert rates == [{"head": 0.03, "body": pytest.approx(rate)} for rate in (1e-7, 1e-7, 0.08, 0.08)]
    assert [(sorted(trial.averaged), trial.unscored) for trial in result.trials] == [([2, 4], False)] * 2
    (tmp_path / "train.parquet").unlink()
    assert evaluate(result.output)["clean.wer"] == result.best.score
    assert evaluate(result.output, result.soup["weights"])["clean.wer"] == result.soup["score"] <= result.best.score


def test_a_trial_that_raises_is_recorded_and_one_that_is_killed_goes_on(tmp_path):
    config, lines = sweep_config(tmp_path, {"train.epochs": 4}, die=["trial_001", 2]), []
    result = sweep(config, {"options.mood": {"grid": ["fine", "raises"]}}, concurrency=1, show=lines.append)

    killed, raised = result.trials
    assert (killed.status, result.best) == ("finished", killed)
    own = [line for line in diary(tmp_path) if line["trial"] == "trial_001"]
    assert [line["epoch"] for line in own] == [1, 2, 3, 4] and own[0]["pid"] != own[1]["pid"]
    assert raised.status == "failed" and "sweep_tasks.py" in raised.error
    assert "trial_002 failed: KeyError: 'no such thing'" in result.summary()
    assert sum("retry 1 of 3" in getattr(line, "text", "") for line in lines) == 1


@pytest.mark.parametrize("page", ["written", "nothing to show", "cannot be written"])
def test_an_interrupted_sweep_writes_its_report_and_keeps_its_error(tmp_path, monkeypatch, page):
    file, lines = tmp_path / "sweep" / "report.html", []

    def interrupt(tracker, *arguments):
        tracker.start("trial_001", {LR: 0.1})
        if page != "nothing to show":
            tracker.run_folder("trial_001").write_history([{"epoch": 1, "step": 8, "valid": {"loss": 0.5}}])
        if page == "cannot be written":
            (file / "in the way").mkdir(parents=True)
        raise Interrupted("the real reason")

    monkeypatch.setattr("raytrain.tune.experiment.run_trials", interrupt)
    with pytest.raises(Interrupted, match="the real reason"):
        sweep(sweep_config(tmp_path, {"report": True}), {LR: {"grid": [0.1]}}, show=lines.append)
    assert (file.is_file() and "interrupted" in file.read_text()) == (page == "written")
    assert ("report.html was not written" in lines[-1].text) == (page == "cannot be written")


def test_a_tuner_of_the_users_own_runs_ray_train_trials_and_a_stop_frees_the_workers(tmp_path):
    from ray import tune

    from raytrain.tune import NBestCallback, trainable

    config, callback = sweep_config(tmp_path, {"cluster.workers": 2, "train.epochs": 50}), NBestCallback()
    results = tune.Tuner(
        trainable(config),
        param_space={"train": {"optimizer": {"lr": tune.grid_search([3e-2])}}},
        tune_config=tune.TuneConfig(metric="valid.loss", mode="min"),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "tune"), callbacks=[callback], stop={"epoch": 2}),
    ).fit()

    assert results.get_best_result().metrics["training_iteration"] == 2
    assert [(line["epoch"], line["workers"], line["lr"]) for line in diary(tmp_path)] == [(1, 2, 3e-2), (2, 2, 3e-2)]
    best = callback.result.best
    assert (best.status, sorted(best.averaged)) == ("stopped", [1, 2])
    assert evaluate(tmp_path / "sweep")["loss"] == pytest.approx(best.score)
    wait_until(all_is_free, 60)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_four_trials_of_two_workers_take_turns_on_four_cpus(tmp_path):
    config = sweep_config(tmp_path, {"cluster.workers": 2})
    result = sweep(config, {LR: {"grid": [3e-2, 1e-4, 1e-5, 1e-6]}}, scheduler="asha", show=show_nothing)

    assert [(trial.status, trial.epochs) for trial in result.trials] == [("finished", 3), *[("stopped", 1)] * 3]
    assert all(trial.score is not None for trial in result.trials)
    lines = diary(tmp_path)
    assert len(lines) == 6 and {line["workers"] for line in lines} == {2}
    assert all(one["ended"] <= other["began"] for one, other in pairwise(lines))
    wait_until(all_is_free, 60)


@pytest.mark.slow
def test_more_samples_only_add_trials_and_a_searcher_learns_the_old_ones(tmp_path):
    from ray import tune
    from ray.tune.schedulers import MedianStoppingRule
    from ray.tune.search.optuna import OptunaSearch

    config, space = sweep_config(tmp_path, {"train.epochs": 2}), {LR: tune.loguniform(1e-4, 1e-1)}

    def run(samples, seed):
        searcher, scheduler = OptunaSearch(seed=seed), MedianStoppingRule("epoch", "valid.acc", "max", grace_period=9)
        options = {"search": searcher, "scheduler": scheduler, "concurrency": 1, "show": show_nothing}
        return sweep(config, space, samples=samples, **options), searcher

    first, _ = run(2, seed=1)
    second, searcher = run(3, seed=2)  # draws other values than those that the first two trials had
    assert list(second.trials[:2]) == list(first.trials) and len(diary(tmp_path)) == 6
    learnt = [trial.params for trial in searcher._ot_study.trials if trial.value is not None]
    assert learnt == [trial.params for trial in second.trials]
    with pytest.raises(InputError, match=f"sweep.space.{LR}: was"):
        sweep(config, {LR: tune.uniform(1e-4, 1e-1)}, samples=3, search=searcher, show=show_nothing)


@pytest.mark.slow
def test_a_sweep_with_no_model_fails_and_runs_again_once_mended(tmp_path):
    space, broken = {LR: {"choice": [1e-2]}}, sweep_config(tmp_path, {"options.mood": "raises", "report": True})
    with pytest.raises(RunError, match=r"no trial gave a model:\n  trial_001: KeyError"):
        sweep(broken, space, search="optuna", show=show_nothing)
    assert "no such thing" in (tmp_path / "sweep" / "report.html").read_text()
    assert recorded(tmp_path / "sweep")["status"] == "failed"
    assert sweep(sweep_config(tmp_path), space, search="optuna", show=show_nothing).best.epochs == 3


@pytest.mark.slow
def test_a_sweep_whose_trials_are_all_refused_is_wrong_input(tmp_path):
    with pytest.raises(InputError, match=r"no trial gave a model:\n  trial_001: sweep.by: epoch 1 has no score"):
        sweep(sweep_config(tmp_path), {LR: {"choice": [1e-2]}}, by="valid.los:min", show=show_nothing)


@pytest.mark.slow
def test_pbt_runs_on_an_object_store(tmp_path, s3):
    config = sweep_config(tmp_path, {"output": str(s3 / "sweep"), "train.epochs": 2, "checkpoint.search": True})
    result = sweep(config, {LR: {"grid": [3e-2, 1e-7]}}, scheduler="pbt", concurrency=1, show=show_nothing)

    epochs = {(line["trial"], line["epoch"]): line for line in diary(tmp_path)}
    assert epochs["trial_002", 2]["before"] == epochs["trial_001", 1]["after"]
    assert result.best.weights.endswith("/valid.loss.search.pth")
    assert evaluate(result.output)["loss"] == pytest.approx(result.best.score)


@pytest.mark.slow
def test_a_population_that_trains_side_by_side_outlives_a_kill_and_keeps_its_lines_of_descent(tmp_path):
    config, space = (
        sweep_config(tmp_path, {"train.epochs": 8}, die=["trial_002", 3]),
        {LR: {"loguniform": [1e-6, 3e-2]}},
    )
    result = sweep(config, space, samples=4, scheduler="pbt", concurrency=2, show=show_nothing)

    assert [(trial.status, trial.epochs) for trial in result.trials] == [("finished", 8)] * 4
    assert (tmp_path / "diary.died").exists()
    assert any(trial.copies for trial in result.trials)
    lines = diary(tmp_path)
    made = {(line["epoch"], line["after"]) for line in lines}
    assert all((line["epoch"] - 1, line["before"]) in made for line in lines if line["epoch"] > 1)
    assert all(1e-6 <= line["lr"] <= 3e-2 for line in lines)
    for trial in result.trials:
        assert evaluate(tmp_path / "sweep" / trial.trial)["loss"] == pytest.approx(trial.score)

    # With no trial left to run, the same sweep only does what is missing.
    again = sweep(config, space, samples=4, scheduler="pbt", soup=True, show=show_nothing)
    assert again.soup["trials"][0] == result.best.trial and diary(tmp_path) == lines


@pytest.mark.slow
def test_the_callback_averages_the_trials_of_a_restored_tuner(tmp_path):
    from ray import tune

    from raytrain.tune import NBestCallback, trainable

    config = sweep_config(tmp_path, die=["trial", 2])
    tune.Tuner(
        trainable(config),
        param_space={LR: 3e-2},
        tune_config=tune.TuneConfig(trial_name_creator=lambda trial: "trial"),
        run_config=tune.RunConfig(name="mine", storage_path=str(tmp_path), callbacks=[NBestCallback()]),
    ).fit()
    assert recorded(tmp_path / "sweep")["trials"][0]["status"] == "failed"

    tune.Tuner.restore(str(tmp_path / "mine"), trainable(config), resume_errored=True).fit()
    (trial,) = recorded(tmp_path / "sweep")["trials"]
    assert (trial["status"], len(trial["averaged"])) == ("finished", 2)
    assert [line["epoch"] for line in diary(tmp_path)] == [1, 2, 3]


@pytest.mark.slow
def test_pbt_goes_on_copying_when_the_trial_that_all_wait_for_diverges(tmp_path):
    space = {LR: {"grid": [3e-2, 1e-7]}, "options.mood": {"grid": ["fine", "diverges"]}}
    config = sweep_config(tmp_path, {"train.epochs": 5})
    result = sweep(config, space, scheduler="pbt", concurrency=1, show=show_nothing)

    failed = [trial for trial in result.trials if trial.status == "failed"]
    assert [(trial.epochs, trial.score, trial.error[:8]) for trial in failed] == [(2, None, "diverged")] * 2
    others = [trial for trial in result.trials if trial not in failed]
    assert all(trial.epochs == 5 for trial in others) and any(trial.copies for trial in others)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it tells a reserved GPU by torch's failure to find it")
def test_a_gpu_trial_is_scored_after_the_last_trial_on_a_gpu_that_ray_has_reserved(tmp_path, add_node):
    base = Base(sweep_config(tmp_path))
    train_trial(base, "trial_001", {}, 2)
    add_node(num_cpus=1, num_gpus=1)
    tracker = tracker_of(Base(base.config.override({"cluster.device": "gpu"})), on_cpu=False)
    tracker.start("trial_001", {})
    tracker.end("trial_001", "stopped")
    assert tracker.get("trial_001").error is None
    assert not tracker.conclude()
    assert "Ray gave a worker a GPU" in tracker.get("trial_001").error
