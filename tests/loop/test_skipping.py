"""`train.skip_steps`."""

import pytest
import torch

from benchmarks.fault_checks import outcome
from raytrain import Hook, InputError, RunError, Trainer
from raytrain.config.steps import StepSet
from raytrain.hooks import LoggerHook
from tests.gloo import fit_on
from tests.kills import train, train_with_kills
from tests.loop.test_carry import Stream, config_in
from tests.optim.gans import gan_config
from tests.toy import Recorder, StepWatch, Toy, final_weights, fit, same_bits, toy_config, weights

# Epochs have 8 steps. These are the run's first, an epoch's last, a whole epoch, and the run's last.
SKIPPED = ["1", "4-5", "8-17", 24]
TAKEN = [2, 3, 6, 7, 18, 19, 20, 21, 22, 23]


class Rates(Hook):
    def __init__(self):
        self.by_step = {}

    def after_train_iter(self, run):
        self.by_step[run.step] = [each.param_groups[0]["lr"] for each in run.optimizers.values()]


def test_the_weights_are_a_plain_loops_that_leaves_those_batches_out(tmp_path):
    schedule = {"train.scheduler": {"name": "cosineannealinglr", "interval": "step"}}
    fit(toy_config(tmp_path / "all", schedule), planned := Recorder())
    result = fit(toy_config(tmp_path, {**schedule, "train.skip_steps": SKIPPED}), taken := Recorder())
    assert [each["utt_id"] for each in taken.batches] == [planned.batches[step - 1]["utt_id"] for step in TAKEN]

    torch.manual_seed(0)
    model = Toy().build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    optimizer._opt_called = True
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 24)
    for step, batch in enumerate(planned.batches, 1):
        if step in TAKEN:
            optimizer.zero_grad()
            Toy().step(model, batch)[0].backward()
            optimizer.step()
        scheduler.step()
    torch.testing.assert_close(final_weights(result), model.state_dict())
    assert [(line["step"], bool(line["train"])) for line in result.history] == [(8, True), (16, False), (24, True)]


def test_kills_and_other_workers_change_nothing(tmp_path, monkeypatch):
    settings = {
        "train.skip_steps": SKIPPED,
        "train.exact": True,
        "data.micro_batch_size": 4,
        "options": {"dropout": 0.2},
        "checkpoint.every_steps": 2,
        "hooks": ["ema", {"name": "jsonl", "interval": 2}],
    }
    fit(toy_config(tmp_path / "whole", settings))
    monkeypatch.setattr("raytrain.loop.hook_list.QUEUEING_DEVICES", ("cpu",))  # windows are logged late, as on a GPU
    fit(toy_config(tmp_path / "late", settings))
    assert outcome(tmp_path / "late/run") == outcome(tmp_path / "whole/run")
    train_with_kills(config := toy_config(tmp_path / "killed", settings), [6, 18])
    fit(config)
    assert outcome(tmp_path / "killed/run") == outcome(tmp_path / "whole/run")
    fit_on(3, toy_config(tmp_path / "three", settings), watched=False)
    for name in ("3epoch.pth", "3epoch.ema.pth"):
        assert same_bits(weights(tmp_path / "three/run" / name), weights(tmp_path / "whole/run" / name))


def test_saves_and_windows_keep_their_steps_and_the_ema_stands_still(tmp_path):
    class Watch(LoggerHook):
        interval = 2

        def before_run(self, run):
            self.logged, self.saved = [], []

        def log(self, run, values):
            self.logged.append(run.step)

        def after_checkpoint(self, run):
            self.saved += [run.step] if run.phase else []

    settings = {"train.skip_steps": SKIPPED, "checkpoint.every_steps": 5, "checkpoint.keep": "all", "hooks": "ema"}
    fit(toy_config(tmp_path, settings), watch := Watch())
    assert (watch.saved, watch.logged) == ([5, 10, 15, 20], [2, 4, 6, 8, 18, 20, 22, 24])
    assert same_bits(weights(tmp_path / "run/1epoch.ema.pth"), weights(tmp_path / "run/2epoch.ema.pth"))


def test_each_optimizers_schedule_moves_in_its_own_turns(tmp_path):
    train(gan_config(tmp_path / "all"), planned := Rates())
    train(gan_config(tmp_path, {"train.skip_steps": "3-9"}), taken := Rates())
    assert taken.by_step == {step: rates for step, rates in planned.by_step.items() if not 3 <= step <= 9}


class Forgetful(Stream):
    def step(self, model, batch):
        carry, starts = batch["carry"], batch["chunk_start"]
        self.empty.append(not carry)
        carry.setdefault("place", starts)
        carry.setdefault("state", torch.zeros(len(starts), 1, 3))
        return super().step(model, batch)


def test_no_state_is_carried_across_the_gap(tmp_path):
    Forgetful.empty = []
    changes = {"train__skip_steps": 3, "train__steps": 5, "data__micro_batch_size": None, "hooks": []}
    train(config_in(tmp_path, **changes).override({"task": Forgetful}))
    assert Forgetful.empty[:4] == [True, False, True, False]


def test_a_resume_may_change_only_the_steps_that_lie_ahead(tmp_path):
    whole = fit(toy_config(tmp_path / "whole", {"train.skip_steps": ["3-4", "11-13"]}))
    watch = StepWatch(10)
    Trainer(toy_config(tmp_path, {"train.skip_steps": ["3-4", "20"]}), [watch], show=lambda _: None).train(
        watch.reached
    )
    for behind in (["3-4", "10-13"], ["11-13"]):
        with pytest.raises(InputError, match=r"train.skip_steps: up to step 10, .* was \[3-4\]"):
            fit(toy_config(tmp_path, {"train.skip_steps": behind}))
    resumed = fit(toy_config(tmp_path, {"train.skip_steps": ["11-13", 4, 3]}))
    assert resumed.history == whole.history and same_bits(final_weights(resumed), final_weights(whole))


def test_an_epoch_whose_other_steps_are_not_finite_ends_the_run(tmp_path):
    class Broken(Toy):
        def step(self, model, batch):
            return super().step(model, batch)[0] * torch.nan

    with pytest.raises(RunError, match="any of the 5 steps of epoch 1"):
        fit(toy_config(tmp_path, {"task": Broken, "train.skip_steps": "2-4"}))


@pytest.mark.parametrize(
    ("text", "said"), [("0-3", "count from 1"), ("9-3", "write 3-9"), ("3..9", "such as 1200-1300"), (True, "such as")]
)
def test_a_wrong_range_is_refused(tmp_path, text, said):
    with pytest.raises(InputError, match=f"train.skip_steps.*{said}"):
        toy_config(tmp_path, {"train.skip_steps": [text]})


def test_ranges_may_overlap_and_touch():
    steps = StepSet(["5-6", "3-4", "9", "4-5"])
    assert (list(steps.ranges(4, 9)), list(steps.gaps(1, 10))) == ([(4, 6), (9, 9)], [(1, 2), (7, 8), (10, 10)])
