import copy
from pathlib import Path

import pytest
import torch

from raytrain import Hook, InputError, Priority, average
from raytrain.parallel.dtensors import is_dtensor
from raytrain.store.weights import load_weights
from tests.gloo import fit_on
from tests.kills import train_with_kills
from tests.toy import Net, Toy, fit, same_bits, toy_config, weights

MEANS = {"hooks": ["step_average", "ema"], "checkpoint.keep": "all", "options.batchnorm": True}


class EveryStep(Hook):
    priority = Priority.LOWEST

    def __init__(self):
        self.states = []

    def after_train_iter(self, run):
        state = run.model.state_dict()
        self.states.append(
            {key: each.full_tensor() if is_dtensor(each) else each.clone() for key, each in state.items()}
        )

    def mean(self, steps):
        states = [self.states[step - 1] for step in steps]
        mean = {key: torch.stack([each[key] for each in states]).double().mean(0).float() for key in states[0]}
        return mean | {
            key: each
            for key, each in self.states[steps[-1] + -steps[-1] % 8 - 1].items()
            if not each.is_floating_point()
        }


class Thaws(Hook):
    def before_train_iter(self, run):
        if run.step == 11:
            run.optimizer.add_param_group({"params": [run.model.head.weight.requires_grad_(True)]})


class Tied(Toy):
    def build_model(self):
        model = Net(**self.options)
        model.twin = copy.copy(model.head)
        return model


@pytest.mark.parametrize(
    ("settings", "every"),
    [({}, 1), ({"hooks": [{"name": "step_average", "every": 3}]}, 3), ({"task": Tied}, 1)],
)
def test_a_window_is_the_mean_of_the_weights_after_its_steps(tmp_path, settings, every):
    seen = EveryStep()
    run = fit(toy_config(tmp_path, MEANS | settings), seen).output
    for first, last in ((1, 3), (2, 3), (2, 2)):
        expected = seen.mean([step for step in range(8 * first - 7, 8 * last + 1) if step % every == 0])
        (file,) = average(run, window=f"{first}-{last}")
        torch.testing.assert_close(dict(weights(file)), expected, rtol=2e-7, atol=0)


def test_a_parameter_that_thaws_inside_an_epoch_counts_with_its_frozen_steps(tmp_path):
    seen, settings = EveryStep(), {"train.freeze": ["head"], "checkpoint.trainable_only": True}
    run = fit(toy_config(tmp_path, MEANS | settings), seen, Thaws()).output
    assert not torch.equal(seen.states[0]["head.weight"], seen.states[-1]["head.weight"])
    (file,) = average(run, window="2-3")
    torch.testing.assert_close(dict(load_weights(file)), seen.mean(range(9, 25)), rtol=2e-7, atol=0)


def test_kills_change_no_bit_and_the_hook_changes_none_of_the_run(tmp_path):
    fit(toy_config(tmp_path / "a", MEANS))
    train_with_kills(toy_config(tmp_path / "b", MEANS | {"checkpoint.every_steps": 3}), [4, 9, 17])
    fit(toy_config(tmp_path / "c", MEANS | {"hooks": []}))
    assert same_bits(*(weights(tmp_path / run / "run/3epoch.step_mean.pth") for run in "ab"))
    assert same_bits(*(weights(tmp_path / run / "run/3epoch.pth") for run in "ac"))


def test_sharded_means_resume_on_another_number_of_workers(tmp_path):
    config = toy_config(tmp_path, MEANS | {"train.strategy": "fsdp2", "data.micro_batch_size": 2})
    _, ((seen, _), _) = fit_on(2, config, [EveryStep()], interrupt_at=11)
    result, ((later, _), *_) = fit_on(3, config, [EveryStep()])
    seen.states += later.states
    (file,) = average(result.output, window="2-3")
    torch.testing.assert_close(dict(weights(file)), seen.mean(range(9, 25)), rtol=2e-7, atol=0)


def test_a_kept_epoch_keeps_the_means_on_both_its_sides(tmp_path):
    settings = {
        "hooks": ["step_average"],
        "train.epochs": 6,
        "checkpoint.best": "train.loss:min",
        "checkpoint.nbest": 1,
    }
    run = Path(fit(toy_config(tmp_path, settings)).output)
    assert sorted(file.name[0] for file in run.glob("?epoch.pth")) == ["5", "6"]
    assert sorted(file.name[0] for file in run.glob("*.step_mean.pth")) == ["4", "5", "6"]
    with pytest.raises(InputError, match=r"after epoch 2 and 6.*has those after 4, 5, 6"):
        average(run, window="3-6")
    with pytest.raises(InputError, match="such as 1-6"):
        average(run, window="5-7")


def test_a_hook_that_came_late_gives_no_mean_of_the_steps_before(tmp_path):
    run = fit(toy_config(tmp_path, {"train.epochs": 1})).output
    with pytest.raises(InputError, match=r"train with `hooks: .step_average"):
        average(run, window="1-1")
    fit(toy_config(tmp_path, {"hooks": ["step_average"]}), accept_changes=True)
    with pytest.raises(InputError, match="did not run all through --window 1-3"):
        average(run, window="1-3")
    assert weights(average(run, window="3-3")[0]).keys() == Net().state_dict().keys()
