import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from raytrain import Hook, InputError, Trainer, average, evaluate
from raytrain.config import Criterion
from raytrain.tune.results import TrialResult
from tests.gloo import fit_on
from tests.kills import Killed
from tests.toy import WIDTH, Net, Recorder, Toy, fit, same_bits, toy_config, toy_table, weights

# A rate at which the epochs scatter, so that an average wins.
SEARCH = {"checkpoint.search": True, "checkpoint.keep": "all", "train.epochs": 5, "train.optimizer.lr": 0.6}
calls = Counter()


class Watched(Toy):
    """It spoils its batch, which the next evaluation must not see."""

    def transform(self, chunk, rng, training):
        calls["read"] += not training
        return chunk

    def step(self, model, batch):
        if not model.training:
            calls["step"] += 1
            if calls["step"] == calls["die at"]:
                raise Killed
        outputs = super().step(model, batch | {"speech": batch["speech"].clone()})
        batch["speech"].zero_()
        return outputs


class Measured(Watched):
    def predict(self, model, batch):
        return {"probability": model(batch["speech"][:, :WIDTH]).softmax(1)[:, 1]}

    def measure(self, record, prediction):
        return {"miss": (float(prediction["probability"]) - record["label"]) ** 2}


class Scored(Measured):
    def score(self, rows):
        return {"miss": sum(row["miss"] for row in rows) / len(rows)}


@pytest.fixture(autouse=True)
def fresh_counts():
    calls.clear()


def noisy_table(records, seed):
    """A quarter of the labels are wrong."""
    table = toy_table(records, seed)
    return table.set_column(2, "label", [[label ^ (at % 8 < 2) for at, label in enumerate(table["label"].to_pylist())]])


def noisy_config(folder, settings=None):
    folder.mkdir(exist_ok=True)
    for name, records, seed in (("train", 33, 0), ("valid", 7, 1)):
        if not (folder / f"{name}.parquet").exists():
            pq.write_table(noisy_table(records, seed), folder / f"{name}.parquet")
    return toy_config(folder, settings)


def record(run, name="valid.loss", till=""):
    return json.loads(Path(run, f"{name}.search{till}.json").read_text())


def named_sets(folder):
    folder.mkdir(exist_ok=True)
    for seed, name in enumerate(("dev", "test"), 5):
        pq.write_table(noisy_table(40, seed), folder / f"{name}.parquet")
    return {"data.valid": [{"path": str(folder / f"{name}.parquet"), "name": name} for name in ("dev", "test")]}


def test_each_score_is_that_of_its_average_and_the_best_becomes_the_runs_weights(tmp_path):
    result = fit(noisy_config(tmp_path, SEARCH | {"task": Watched, "hooks": ["step_average"]}))
    run, found = result.output, record(result.output)
    assert {each["method"] for each in found["tried"]} == {"greedy", "nbest", "window", "steps"}
    for each in found["tried"]:
        if each["steps"]:
            assert each["steps"] == [8 * each["epochs"][0] - 7, 8 * each["epochs"][-1]]
            average(run, tmp_path / "mean.pth", window=f"{each['epochs'][0]}-{each['epochs'][-1]}")
        else:
            average([f"{run}/{epoch}epoch.pth" for epoch in each["epochs"]], tmp_path / "mean.pth")
        assert each["score"] == pytest.approx(evaluate(run, tmp_path / "mean.pth")["loss"], rel=1e-6)
    best = min(line["valid"]["loss"] for line in result.history)
    assert found["score"] == min(each["score"] for each in found["tried"]) < found["best_epoch"]["score"] == best
    assert result.weights.endswith("valid.loss.search.pth")
    assert evaluate(run) == result.averages["valid.loss.search"].scores
    assert evaluate(run)["loss"] == found["score"]
    assert "needs 10 batches" in found["comparison"]["why_no_interval"]
    trial = TrialResult("t", {}).with_averages(result.averages, Criterion.parse("valid.loss:min"))
    assert (trial.score, trial.weights) == (found["score"], "t/valid.loss.search.pth")
    fit(noisy_config(tmp_path), overwrite=True)
    assert not [*Path(run).glob("*search*"), *Path(run).glob("*step_mean*")]


@pytest.mark.parametrize("by", ["loss", "miss"])
def test_the_data_is_read_once_if_it_fits_and_the_result_is_the_same_if_not(tmp_path, by):
    run = fit(noisy_config(tmp_path, SEARCH | {"task": Measured, "predict": {}, "checkpoint.search": False})).output
    calls.clear()
    evaluate(run)
    once, found = calls["read"], []
    for megabytes in (100, 0):
        calls.clear()
        average(run, search=True, by=f"valid.{by}:min", overrides={"checkpoint.search.memory_mb": megabytes})
        found.append((record(run, f"valid.{by}"), calls["read"]))
    assert found[0][0] == found[1][0]
    assert found[0][1] == once < found[1][1] / 3
    assert evaluate(run) == evaluate(run, "valid.loss.ave.pth")  # a later search leaves the run's own weights


def test_a_killed_search_goes_on_where_it_was(tmp_path):
    settings = SEARCH | {"task": Watched}
    unbroken = fit(noisy_config(tmp_path / "a", settings))
    whole, calls["die at"], calls["step"] = calls["step"], calls["step"] - 7, 0
    with pytest.raises(Killed):
        fit(noisy_config(tmp_path / "b", settings))
    shutil.copytree(tmp_path / "b/run", tmp_path / "copy")
    calls.clear()
    resumed = fit(noisy_config(tmp_path / "b", settings))
    assert calls["step"] <= 12 < whole - 12 - 7  # the n best, the best epoch, and the rest
    assert record(resumed.output) == record(unbroken.output)
    assert same_bits(weights(resumed.weights), weights(unbroken.weights))
    assert not list(Path(resumed.output).glob("search.partial*"))
    other = named_sets(tmp_path)["data.valid"][0]["path"]
    average(tmp_path / "copy", search=True, overrides={"data.valid": other})
    assert not {each["score"] for each in record(tmp_path / "copy")["tried"]} & {
        each["score"] for each in record(unbroken.output)["tried"]
    }


def test_it_chooses_on_one_set_and_reports_on_another(tmp_path):
    settings = SEARCH | named_sets(tmp_path) | {"predict": {}, "checkpoint.search": {"report_on": "test"}}
    settings |= {"checkpoint.best": ["valid.dev.miss:min", "valid.dev.loss:min"]}
    comparisons = []
    for task in (Measured, Scored):
        result = fit(noisy_config(tmp_path / task.__name__, settings | {"task": task}))
        for stat, over, count in (("miss", "records", 40), ("loss", "batches", 10)):
            found = record(result.output, f"valid.dev.{stat}")
            own = evaluate(result.output, f"valid.dev.{stat}.search.pth")
            best = evaluate(result.output, f"valid.dev.{stat}.best.pth")
            assert found["score"] == own[f"dev.{stat}"] == min(each["score"] for each in found["tried"])
            comparisons.append(comparison := found["comparison"])
            assert (comparison["over"], comparison["count"], comparison["held_out"]) == (over, count, True)
            assert comparison["gain"] == best[f"test.{stat}"] - own[f"test.{stat}"]
            assert comparison["interval"][0] < comparison["gain"] < comparison["interval"][1]
    assert comparisons[0]["interval"] == pytest.approx(comparisons[2]["interval"])


@pytest.mark.parametrize(("workers", "strategy"), [(3, "ddp"), (2, "fsdp2")])
def test_workers_find_what_one_process_does(tmp_path, workers, strategy):
    settings = SEARCH | named_sets(tmp_path) | {"task": Measured, "predict.batch_size": 40, "train.strategy": strategy}
    settings |= {"hooks": ["ema", "step_average"], "options.batchnorm": True, "data.micro_batch_size": 12 // workers}
    settings |= {"checkpoint.best": ["valid.loss:min", "valid_ema.miss:min"], "checkpoint.refresh_batchnorm": 3}
    settings |= {"train.epochs": 3, "checkpoint.search.evaluations": 4}
    result, _ = fit_on(workers, noisy_config(tmp_path, settings), score_on_workers=True)
    run, names = result.output, ("valid.loss", "valid_ema.miss")
    found, state = [record(run, name) for name in names], weights(result.weights)
    assert found[0]["comparison"]["count"] == 20
    torch.testing.assert_close(weights(average(run, search=True)[0]), state)
    for name, theirs in zip(names, found, strict=True):
        own = record(run, name, ".till3epoch")
        assert [each["score"] for each in own["tried"]] == pytest.approx([each["score"] for each in theirs["tried"]])
        if own["comparison"]:
            assert own["comparison"]["interval"] == pytest.approx(theirs["comparison"]["interval"], abs=1e-5)


def test_batchnorm_is_measured_as_torchs_swa_does_on_batches_that_were_trained_on(tmp_path):
    seen, settings = Recorder(), SEARCH | {"options.batchnorm": True, "checkpoint.refresh_batchnorm": 5}
    result = fit(noisy_config(tmp_path, settings | {"hooks": ["step_average"], "train.skip_steps": "2-3"}), seen)
    run = result.output
    later = [*average(run, n=3), *average(run, window="2-4"), *average(run)]
    assert later[-1].endswith("ave_2best.till5epoch.pth")  # what result.json describes stays
    assert record(run)["score"] < record(run)["best_epoch"]["score"]
    for file in (result.weights, f"{run}/valid.loss.ave.pth", *later):
        model = Net(batchnorm=True)
        model.load_state_dict(state := weights(file))
        torch.optim.swa_utils.update_bn([batch["speech"] for batch in seen.batches[:5]], model)
        for key in ("blocks.1.0.running_mean", "blocks.1.0.running_var"):
            torch.testing.assert_close(state[key], model.state_dict()[key])
    assert evaluate(run, "valid.loss.ave.pth") == result.averages["valid.loss.ave_2best"].scores
    assert evaluate(run) == result.averages["valid.loss.search"].scores


class FreezesInStep(Toy):
    def step(self, model, batch):
        model.blocks[1].eval()
        return super().step(model, batch)


class Freezes(Hook):
    def before_train_epoch(self, run):
        run.model.blocks[1].eval()


@pytest.mark.parametrize("how", [{"task": FreezesInStep}, {"hooks": [f"{__file__}:Freezes"]}])
def test_a_batchnorm_that_training_froze_keeps_its_statistics(tmp_path, how):
    start = Net(batchnorm=True).state_dict()
    start["blocks.1.0.running_mean"] += 3
    torch.save(start, tmp_path / "start.pth")
    settings = {"options.batchnorm": True, "checkpoint.refresh_batchnorm": 2, "train.init": str(tmp_path / "start.pth")}
    assert weights(fit(toy_config(tmp_path, settings | how)).weights)["blocks.1.0.running_mean"].eq(3).all()


def test_a_finished_run_can_be_searched_and_a_later_search_leaves_its_weights(tmp_path):
    fit(noisy_config(tmp_path, SEARCH | {"checkpoint.search": False}))
    run = fit(noisy_config(tmp_path, SEARCH)).output
    assert (before := evaluate(run))["loss"] == record(run)["score"]
    for name, arguments in {
        "valid.loss.search.till5epoch.pth": {"overrides": {"checkpoint.search.evaluations": 1}},
        "valid.loss.max.search.pth": {"by": "valid.loss:max"},
    }.items():
        assert average(run, search=True, **arguments) == [f"{run}/{name}"]
        assert evaluate(run, name)["loss"] > before["loss"] == evaluate(run)["loss"]
    for override, cure in (("checkpoint.nbest=3", "--by and --n"), ("seed=1", "add --search")):
        with pytest.raises(InputError, match=cure):
            average(run, overrides=[override])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"checkpoint.search": 50}, "should be true, false, or keys such as"),
        ({"checkpoint.search": "yes", "data.valid": None}, "data.valid names none"),
        ({"checkpoint.best": "train.loss:min"}, "no score from training"),
        ({"checkpoint.search.report_on": "tset"}, "no set 'tset'.*test"),
        ({"checkpoint.search.report_on": "test"}, "must choose nothing.*valid.dev.loss:min"),
    ],
)
def test_a_search_that_could_not_run_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(noisy_config(tmp_path, SEARCH | named_sets(tmp_path) | settings))


def test_a_score_that_a_hook_adds_leaves_the_n_best(tmp_path):
    class Adds(Hook):
        def after_val_epoch(self, run):
            run.metrics["valid.mos"] = run.epoch

    lines = []
    result = fit(noisy_config(tmp_path, SEARCH | {"checkpoint.best": "valid.mos:max"}), Adds(), show=lines.append)
    assert result.weights.endswith("valid.mos.ave.pth")
    assert any("no search by valid.mos" in getattr(line, "text", "") for line in lines)
    with pytest.raises(InputError, match=r"cannot be searched by valid.mos"):
        average(result.output, search=True)
    with pytest.raises(InputError, match="--search takes no --n"):
        average(result.output, search=True, n=2)
