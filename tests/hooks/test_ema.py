import pytest
import torch

from raytrain import Hook, Priority, Trainer, evaluate
from raytrain.display import show_nothing
from raytrain.store.folder import RunFolder
from tests.gloo import fit_on
from tests.kills import train, train_with_kills
from tests.toy import same_bits, toy_config, weights

MODEL = {
    "train.threads": 1,
    "options": {"dropout": 0.2, "batchnorm": True},
    "train.epochs": 2,
    "checkpoint.keep": "all",
}


class EveryStep(Hook):
    priority = Priority.LOWEST

    def __init__(self):
        self.states = []

    def before_run(self, run):
        self.after_train_iter(run)

    def after_train_iter(self, run):
        self.states.append({key: value.clone() for key, value in run.model.state_dict().items()})


@pytest.mark.parametrize(("every", "warmup"), [(1, False), (2, True)])
def test_the_file_holds_the_moving_average_of_every_steps_weights(tmp_path, every, warmup):
    seen, hook = EveryStep(), {"name": "ema", "decay": 0.5, "every": every, "warmup": warmup}
    train(toy_config(tmp_path, MODEL, hooks=[hook]), seen)
    saved = weights(tmp_path / "run/2epoch.ema.pth")
    for key, expected in seen.states[0].items():
        for n, state in enumerate(seen.states[every::every], 1):
            decay = min(0.5, (1 + n) / (10 + n)) if warmup else 0.5
            expected = decay * expected + (1 - decay) * state[key] if expected.is_floating_point() else state[key]
        torch.testing.assert_close(saved[key], expected)
    assert not torch.equal(saved["head.weight"], seen.states[-1]["head.weight"])


def test_it_leaves_training_alone_and_is_scored_ranked_and_averaged_under_its_own_name(tmp_path):
    train(toy_config(tmp_path / "plain", MODEL))
    config = toy_config(
        tmp_path, {**MODEL, "checkpoint.best": "valid_ema.loss:min"}, hooks=[{"name": "ema", "decay": 0.9}]
    )
    result = Trainer(config, show=show_nothing).fit()
    run = tmp_path / "run"
    assert same_bits(weights(run / "2epoch.pth"), weights(tmp_path / "plain/run/2epoch.pth"))
    assert result.history[1]["valid_ema"] == pytest.approx(evaluate(run, "2epoch.ema.pth"))
    assert result.history[1]["valid_ema"] != result.history[1]["valid"]
    mean = sum(weights(run / f"{epoch}epoch.ema.pth")["head.weight"] for epoch in (1, 2)) / 2
    torch.testing.assert_close(weights(run / "valid_ema.loss.ave.pth")["head.weight"], mean)


def test_it_has_the_same_bits_after_kills(tmp_path):
    settings = {**MODEL, "hooks": [{"name": "ema", "decay": 0.9}], "checkpoint.every_steps": 3, "train.freeze": "head"}
    whole, broken = toy_config(tmp_path / "whole", settings), toy_config(tmp_path / "broken", settings)
    train(whole)
    train_with_kills(broken, [5, 9, 14])
    assert same_bits(weights(f"{whole.output}/2epoch.ema.pth"), weights(f"{broken.output}/2epoch.ema.pth"))
    assert RunFolder(whole.output).read_history() == RunFolder(broken.output).read_history()


def test_slices_of_fsdp2_give_the_average_of_one_process_across_a_resume(tmp_path):
    settings = {"hooks": [{"name": "ema", "decay": 0.9}], "train.epochs": 1, "options.hidden": 7}
    train(toy_config(tmp_path / "alone", settings))
    config = toy_config(tmp_path, {**settings, "train.strategy": "fsdp2"})
    fit_on(2, config, interrupt_at=3)
    fit_on(2, config)
    torch.testing.assert_close(*(weights(each / "run/1epoch.ema.pth") for each in (tmp_path, tmp_path / "alone")))
