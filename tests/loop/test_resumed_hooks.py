"""Whatever a hook does to a run, a resume ends as the unbroken run does."""

import os

import pytest
import torch

from raytrain import Hook, Trainer
from raytrain.display import show_nothing
from raytrain.loop.hook import Leave
from tests.gloo import fit_on
from tests.toy import StepWatch, final_weights, fit, same_bits, toy_config, weights

QUICK = {"train.threads": 1}


def broken_and_unbroken(folder, make_hook, at, phase=None, overrides=None):
    overrides = QUICK | (overrides or {})
    config, watch = toy_config(folder / "broken", overrides), StepWatch(at, phase)
    assert not Trainer(config, [make_hook(), watch], show=show_nothing).train(watch.reached)
    resumed, unbroken = fit(config, make_hook()), fit(toy_config(folder / "unbroken", overrides), make_hook())
    assert resumed.history == unbroken.history
    assert same_bits(final_weights(resumed), final_weights(unbroken))
    return unbroken


class Drawing(Hook):
    """Sets up what is in no state dict, from random numbers and from where the run stands."""

    def before_run(self, run):
        self.offset = torch.rand(()).item()

    def before_train_epoch(self, run):
        self.gain = torch.rand(()).item() + run.step / 10 + run.epoch_step + run.epoch_steps / 100

    def before_val_epoch(self, run):
        self.gain += torch.rand(()).item() + run.step / 10 + run.epoch_step + run.epoch_steps / 100

    def before_train_iter(self, run):
        run.batch["speech"] = run.batch["speech"] * self.gain + self.offset

    before_val_iter = before_train_iter


@pytest.mark.parametrize(("at", "phase"), [(11, None), (1, "valid")])
def test_a_stage_that_is_entered_again_sees_the_same_position_and_random_numbers(tmp_path, at, phase):
    broken_and_unbroken(tmp_path, Drawing, at, phase)


def test_an_epochs_length_is_known_when_it_begins(tmp_path):
    lengths = []

    class Lengths(Hook):
        def before_train_epoch(self, run):
            lengths.append(run.epoch_steps)

        before_val_epoch = before_train_epoch

    fit(toy_config(tmp_path, QUICK | {"train.steps": 11}), Lengths())
    assert lengths == [8, 2, 3, 2]


class Budget(Hook):
    """Begins no new epoch once ten steps are spent."""

    spent = 0

    def after_train_iter(self, run):
        self.spent += 1

    def before_train_epoch(self, run):
        if self.spent >= 10:
            run.stop()

    def state_dict(self):
        return {"spent": self.spent}

    def load_state_dict(self, state):
        self.spent = state["spent"]


def test_a_stage_that_is_entered_again_does_not_stop_the_run(tmp_path):
    assert broken_and_unbroken(tmp_path, Budget, 12).history[-1]["step"] == 16


def test_a_stop_before_an_epoch_saves_the_one_before(tmp_path):
    result = fit(toy_config(tmp_path, QUICK | {"checkpoint.every_epochs": 5}), Budget())
    assert [line.get("saved", True) for line in result.history] == [False, True]
    assert same_bits(weights(result.weights), weights(tmp_path / "run/2epoch.pth"))


def test_a_request_to_save_the_epoch_outlasts_an_interrupted_validation(tmp_path):
    class SaveFirst(Hook):
        def after_train_epoch(self, run):
            if run.epoch == 1:
                run.save()

    result = broken_and_unbroken(tmp_path, SaveFirst, 1, "valid", {"checkpoint.every_epochs": 3})
    assert [line.get("saved", True) for line in result.history] == [True, False, True]


class Unfreeze(Hook):
    def before_train_epoch(self, run):
        if run.epoch == 2:
            run.model.blocks.requires_grad_(True)
            run.optimizer.add_param_group({"params": run.model.blocks.parameters(), "lr": 0.003})


@pytest.mark.parametrize("at", [11, 19])
def test_a_parameter_group_that_a_hook_added_is_resumed_and_so_is_its_ema(tmp_path, at):
    overrides = {"train.freeze": ["blocks"], "hooks": [{"name": "ema", "decay": 0.8}]}
    broken_and_unbroken(tmp_path, Unfreeze, at, overrides=overrides)


class ThawAtStep(Hook):
    def before_train_iter(self, run):
        run.model.blocks.requires_grad_(run.step >= 3)

    def before_run(self, run):
        run.model.blocks.requires_grad_(False)


def test_a_parameter_thawed_inside_an_epoch_is_trained_like_any_other(tmp_path):
    sgd = {"train.epochs": 1, "train.optimizer": {"name": "sgd", "lr": 0.1}}
    alone = broken_and_unbroken(tmp_path, ThawAtStep, 5, overrides=sgd)
    together, _ = fit_on(2, toy_config(tmp_path / "two", sgd), [ThawAtStep()])
    torch.testing.assert_close(final_weights(together), final_weights(alone))


class MainScores(Hook):
    main_only = True

    def after_val_epoch(self, run):
        run.metrics |= {"valid.acc2": torch.tensor(1.0 / run.epoch), "valid.sample": "some text"}


class LastRate(Hook):
    def after_run(self, run):
        self.rate = run.optimizer.param_groups[0]["lr"]


def test_a_score_that_the_main_worker_adds_ranks_and_steers_on_all(tmp_path):
    plateau = {"name": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    config = toy_config(tmp_path, {"checkpoint.best": "valid.acc2:max", "train.scheduler": plateau})
    result, hooks = fit_on(2, config, [LastRate(), MainScores()])
    assert [own[0].rate for own in hooks] == [0.0025, 0.0025]
    assert result.averages["valid.acc2.ave_2best"].epochs == [1, 2]
    assert "sample" not in result.history[0]["valid"]


def test_the_last_epoch_is_on_disk_when_the_run_ends(tmp_path):
    class Looks(Hook):
        def after_run(self, run):
            self.found = (run.writer.busy, os.path.exists(f"{run.config.output}/latest.pth"))

    fit(toy_config(tmp_path, QUICK | {"train.epochs": 1}), hook := Looks())
    assert hook.found == (False, True)


def test_the_save_of_an_interruption_is_like_any_other_to_hooks(tmp_path):
    class Raises(StepWatch):
        told = None

        def after_checkpoint(self, run):
            raise self.error

        def on_exception(self, run):
            self.told = run.exception

    leaves, fails = Raises(2), Raises(4)
    leaves.error, fails.error = Leave(), KeyError("mine")
    config = toy_config(tmp_path, QUICK)
    assert not Trainer(config, [leaves], show=show_nothing).train(leaves.reached)
    with pytest.raises(KeyError):
        Trainer(config, [fails], show=show_nothing).train(fails.reached)
    assert (leaves.told, fails.told) == (None, fails.error)
