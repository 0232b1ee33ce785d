"""A trial an epoch at a time, and one trial taking another's place. No Ray."""

import pytest

from raytrain import InputError, RunError
from raytrain.store.folder import RunFolder
from raytrain.tune.base import Base
from raytrain.tune.trial import lineage
from raytrain.tune.trial.stepping import Halted, Stepper, read_failure
from tests.sweep_tasks import LR, diary, sweep_config
from tests.toy import StepWatch, final_weights, fit, same_bits, weights


def to_the_end(stepper):
    results = [stepper.step()]
    while not results[-1].get("done"):
        results.append(stepper.step())
    return results


def test_a_trial_that_is_closed_takes_no_further_step_and_resumes_to_an_unbroken_runs_bits(tmp_path):
    base = Base(sweep_config(tmp_path))
    stepper, folder = Stepper(base, "a", {LR: 0.02}), RunFolder(tmp_path / "sweep" / "a")
    assert stepper.step()["epoch"] == 1
    stepper.close()
    assert [name.partition("-")[2] for name in folder.checkpoints.names()] == ["step8"]

    results = to_the_end(Stepper(base, "a", {LR: 0.02}))
    assert [result["training_iteration"] for result in results] == [2, 3]
    unbroken = fit(base.changed({LR: 0.02}).override({"output": str(tmp_path / "alone")}))
    assert same_bits(weights(folder.root.path + "/latest.pth"), final_weights(unbroken))
    assert results[-1]["valid.loss"] == unbroken.history[-1]["valid"]["loss"]
    assert "epoch 3/3" in folder.read_bytes("logs/console.log").decode()


@pytest.mark.parametrize("key", ["train.valid_every", "checkpoint.every_epochs"])
def test_only_epochs_that_are_saved_and_scored_are_reported(tmp_path, key):
    base = Base(sweep_config(tmp_path, {key: 2, "train.epochs": 5}))
    assert [result["epoch"] for result in to_the_end(Stepper(base, "a", {}))] == [2, 4, 5]


def test_a_halted_trial_leaves_without_an_error(tmp_path):
    watch = StepWatch(1)
    stepper = Stepper(Base(sweep_config(tmp_path), [watch]), "a", {}, halted=watch.reached)
    with pytest.raises(Halted):
        to_the_end(stepper)
    folder = RunFolder(tmp_path / "sweep" / "a")
    assert read_failure(folder) is None and folder.read_result()["status"] == "interrupted"


@pytest.mark.parametrize(
    ("params", "kind", "message"),
    [
        ({"options.mood": "raises"}, RunError, "KeyError: 'no such thing'"),
        ({"options.mood": "diverges"}, RunError, "diverged: valid.loss was not finite twice in a row, up to epoch 2"),
        ({"options.mood": "diverges", "train.epochs": 1}, RunError, "diverged: no epoch has a finite valid.loss"),
        ({"data.batch_size": 0}, InputError, "data.batch_size"),
    ],
)
def test_a_failure_is_left_in_the_folder_for_the_driver(tmp_path, params, kind, message):
    with pytest.raises(kind, match=message):
        to_the_end(Stepper(Base(sweep_config(tmp_path)), "a", params))
    assert message in read_failure(RunFolder(tmp_path / "sweep" / "a")).text


def test_a_misspelt_score_is_blamed_on_the_key_that_has_it(tmp_path):
    stepper = Stepper(Base(sweep_config(tmp_path, {"sweep.by": "valid.los:min"})), "a", {})
    with pytest.raises(InputError, match=r"^sweep.by: epoch 1 has no score 'valid.los'.*did you mean 'valid.loss'"):
        stepper.step()


def test_a_folder_with_another_trial_or_other_files_is_refused(tmp_path):
    base = Base(sweep_config(tmp_path, {"train.epochs": 1}))
    to_the_end(Stepper(base, "a", {LR: 0.1}))
    (tmp_path / "sweep" / "b").mkdir()
    (tmp_path / "sweep" / "b" / "config.yaml").write_text("mine: true\n")
    for name in ("a", "b"):
        with pytest.raises(InputError, match="holds something other than this trial"):
            Stepper(base, name, {LR: 0.2}).step()
    assert (tmp_path / "sweep" / "b" / "config.yaml").read_text() == "mine: true\n"


@pytest.mark.parametrize("killed", [False, True])
def test_a_copy_takes_the_donors_epochs_as_they_were_and_drops_its_own(tmp_path, monkeypatch, killed):
    schedule = {"name": "steplr", "step_size": 1, "gamma": 0.5}
    base = Base(sweep_config(tmp_path, {"train.epochs": 6, "train.scheduler": schedule}))
    donor, weak = Stepper(base, "donor", {LR: 0.04}), Stepper(base, "weak", {LR: 1e-6})
    donor.step(), donor.step()
    pointer, then = donor.save(), weights(tmp_path / "sweep" / "donor" / "2epoch.pth")
    to_the_end(donor)
    assert not (tmp_path / "sweep" / "donor" / "2epoch.pth").exists()
    weak.step(), weak.step(), weak.step(), weak.step()
    weak.close()

    copy = Stepper(base, "weak", {LR: 0.02}, pointer)
    if killed:  # with its own files gone and the donor's not yet there; the next driver has no pointer
        with monkeypatch.context() as patch, pytest.raises(RunError):
            patch.setattr(lineage, "_duplicate", lambda source, target: 1 / 0)
            copy.step()
        copy = Stepper(base, "weak", {LR: 0.02})
    assert copy.step()["epoch"] == 3
    copy.close()

    folder, donors = RunFolder(tmp_path / "sweep" / "weak"), RunFolder(tmp_path / "sweep" / "donor").read_history()
    assert folder.read_history()[:2] == donors[:2] and len(folder.read_history()) == 3
    assert same_bits(weights(folder.root.path + "/2epoch.pth"), then) and not (folder.root / "4epoch.pth").exists()
    assert diary(tmp_path)[-1]["lr"] == pytest.approx(0.02 * 0.5**2)
    assert lineage.Lineage.read(folder).copies == [{"trial": "donor", "epoch": 2, "params": {LR: 0.02}}]
