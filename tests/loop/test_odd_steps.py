"""Steps that are not finite, or that spike, name their records."""

import random

import pytest

from raytrain.driver.batch import rows_of_step
from raytrain.loop import odd_steps
from raytrain.metrics.spikes import RecentLosses
from raytrain.store.folder import RunFolder
from tests.gloo import fit_on
from tests.kills import train, train_with_kills
from tests.optim.gans import gan_config
from tests.toy import Net, Toy, toy_config


class Troubled(Toy):
    """Options: ids, factor. The loss of the forward pass with those ids is multiplied by it."""

    def build_model(self):
        return Net()

    def step(self, model, batch):
        loss, _ = super().step(model, batch)
        if model.training and batch["utt_id"] == self.options["ids"]:
            return loss * float(self.options["factor"])
        return loss


def named(config):
    return [event for event in RunFolder(config.output).read_events() if event["kind"] == "odd_step"]


@pytest.fixture(scope="module")
def ids(tmp_path_factory):
    """Of the rows of step 19."""
    train(config := toy_config(tmp_path_factory.mktemp("plain")))
    assert named(config) == []
    return [row["id"] for row in rows_of_step(config.output, 19)]


@pytest.mark.parametrize(("factor", "said"), [("100", "loss spiked to"), ("nan", "loss is nan")])
def test_the_step_and_its_records_are_named(tmp_path, ids, factor, said):
    lines, options = [], {"ids": ids, "factor": factor}
    config = toy_config(tmp_path, {"task": Troubled, "options": options, "train.skip_steps": "17"})
    train(config, show=lines.append)
    (warning,) = [line.text for line in lines if getattr(line, "warning", False)]
    assert warning.startswith(f"step 19 (epoch 3): {said}")
    assert warning.endswith(", ".join(map(repr, dict.fromkeys(ids))))
    assert [(event["step"], event["ids"]) for event in named(config)] == [(19, list(dict.fromkeys(ids)))]


def test_a_spike_just_after_a_resume_is_found(tmp_path, ids):
    options = {"ids": ids, "factor": 100}
    config = toy_config(tmp_path, {"task": Troubled, "options": options})
    train_with_kills(config, [18])
    assert [event["step"] for event in named(config)] == [19]


def test_a_spike_in_another_workers_share_is_found(tmp_path, ids):
    config = toy_config(tmp_path, {"task": Troubled, "options": {"ids": ids[6:], "factor": 100}})
    fit_on(2, config, watched=False)
    assert [(event["step"], event["ids"]) for event in named(config)] == [(19, list(dict.fromkeys(ids)))]


class RootOfZero(Toy):
    """A finite loss whose gradient is not, but in every eighth step."""

    calls = 0

    def step(self, model, batch):
        self.calls += model.training
        return super().step(model, batch)[0] + (model.head.bias.sum() * 0 + (self.calls % 8 == 0)).sqrt()


def test_a_diverged_run_does_not_flood_its_log(tmp_path):
    train(config := toy_config(tmp_path, {"task": RootOfZero, "train.epochs": 4}))
    events = named(config)
    assert {event["problem"] for event in events} == {"the gradient is not finite"}
    assert [event["limited"] for event in events] == [False] * (odd_steps.MAX_AT_ONCE - 1) + [True]


def test_each_turns_loss_is_judged_by_itself(tmp_path):
    train(config := gan_config(tmp_path, {"train.epochs": 4, "train.optimizers.generator.every": 15}))
    assert named(config) == []


def test_noise_is_no_spike_and_one_spike_does_not_hide_the_next():
    rng, recent = random.Random(0), RecentLosses()
    losses = [2 * 0.9999**step + rng.gauss(0, 0.1) + 3 * (step in (5000, 5020)) for step in range(20_000)]
    assert [step for step, loss in enumerate(losses) if recent.spikes(loss, 6)] == [5000, 5020]
