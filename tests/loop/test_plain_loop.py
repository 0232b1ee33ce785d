"""The loop against a hand-written one."""

from functools import partial

import pytest
import torch
from torch import nn

from raytrain import InputError, RunError, Task
from tests.toy import WIDTH, Net, Recorder, Toy, final_weights, fit, same_bits, toy_config, weights


def plain_loop(batches, make_optimizer, loss_of, clip=None, make_scheduler=None, **options):
    torch.manual_seed(0)
    model = Net(**options)
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def toy_loss(model, batch):
    return nn.functional.cross_entropy(model(batch["speech"]), batch["label"])


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def test_weights_equal_a_plain_loops_bit_for_bit(tmp_path):
    recorder = Recorder()
    overrides = {"options.batchnorm": True, "train.clip_norm": 0.3, "train.scheduler": "OneCycleLR"}
    result = fit(toy_config(tmp_path, overrides), recorder)

    def one_cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=24)

    assert len(recorder.batches) == 24
    assert same_bits(
        final_weights(result), plain_loop(recorder.batches, adamw, toy_loss, 0.3, one_cycle, batchnorm=True)
    )


class Tokens(Toy):
    """Only rows of label 1 count, so micro-batches have uneven weights, and some have none."""

    def step(self, model, batch):
        losses = nn.functional.cross_entropy(model(batch["speech"]), batch["label"], reduction="none")
        return (losses * batch["label"]).sum() / batch["label"].sum(), {}, batch["label"].sum()


@pytest.mark.parametrize("task", [Toy, Tokens])
@pytest.mark.parametrize("overrides", [{"data.micro_batch_size": 5}, {"data.micro_batch_size": 1, "train.exact": True}])
def test_micro_batches_give_the_whole_batchs_step(tmp_path, task, overrides):
    sgd = {"task": task, "train.optimizer": {"name": "sgd", "lr": 0.3}, "train.epochs": 1}
    whole, split = fit(toy_config(tmp_path / "a", sgd)), fit(toy_config(tmp_path / "b", sgd | overrides))
    torch.testing.assert_close(final_weights(split), final_weights(whole))
    assert split.history[0]["train"] == pytest.approx(whole.history[0]["train"])


class Poisoned(Toy):
    bad_calls = (3,)
    calls = 0

    def step(self, model, batch):
        self.calls += model.training
        bad = model.training and self.calls in self.bad_calls
        return super().step(model, {**batch, "speech": batch["speech"] * (torch.nan if bad else 1)})


@pytest.mark.parametrize("fused", [None, True])
def test_a_non_finite_step_changes_nothing_and_is_counted(tmp_path, fused):
    recorder = Recorder()
    overrides = {"task": Poisoned, "options.batchnorm": True, "train.optimizer.fused": fused, "train.epochs": 1}
    result = fit(toy_config(tmp_path, overrides), recorder)
    del recorder.batches[2]
    expected = plain_loop(recorder.batches, partial(torch.optim.AdamW, lr=1e-2, fused=fused), toy_loss, batchnorm=True)
    assert same_bits(final_weights(result), expected)
    assert result.history[0]["skipped"] == 1
    assert result.history[0]["train"]["loss"] < 1


@pytest.mark.parametrize("fused", [None, True])
def test_a_step_may_replace_a_buffer_by_a_longer_one(tmp_path, fused):
    class Growing(Poisoned):
        def build_model(self):
            model = Net()
            model.register_buffer("calls", torch.zeros(0))
            return model

        def step(self, model, batch):
            result = super().step(model, batch)
            if model.training:
                model.calls = torch.cat([model.calls, torch.tensor([self.calls])])
            return result

    result = fit(toy_config(tmp_path, {"task": Growing, "train.optimizer.fused": fused, "train.epochs": 1}))
    assert final_weights(result)["calls"].tolist() == [1, 2, 4, 5, 6, 7, 8]


def test_an_epoch_of_only_non_finite_steps_ends_the_run(tmp_path):
    class Diverged(Poisoned):
        bad_calls = range(9, 99)

    with pytest.raises(RunError, match="not finite in any of the 8 steps of epoch 2"):
        fit(toy_config(tmp_path, task=Diverged))
    assert (tmp_path / "run/1epoch.pth").exists()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_runs_the_forward_pass_in_that_type_and_learns_alike(tmp_path, precision, dtype):
    class Checked(Toy):
        def step(self, model, batch):
            assert model(batch["speech"]).dtype == dtype
            return super().step(model, batch)

    sgd = {"train.optimizer": {"name": "sgd", "lr": 0.1}, "train.epochs": 1}
    half = fit(toy_config(tmp_path / "a", {"task": Checked, "train.precision": precision, **sgd}))
    torch.testing.assert_close(
        final_weights(half), final_weights(fit(toy_config(tmp_path / "b", sgd))), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(("factor", "skips"), [(1e-7, False), (300.0, True)])
def test_fp16_scales_tiny_losses_up_and_backs_off_from_overflow(tmp_path, factor, skips):
    class Scaled(Toy):
        def step(self, model, batch):
            return super().step(model, batch)[0] * factor

    optimizer = {"name": "sgd", "lr": 0.1 / factor}
    result = fit(toy_config(tmp_path, {"task": Scaled, "train.precision": "fp16", "train.optimizer": optimizer}))
    assert result.history[-1]["valid"]["loss"] / factor < 0.4
    assert ("skipped" in result.history[0]) == skips
    assert "skipped" not in result.history[-1]


def test_activation_checkpointing_runs_a_block_again_and_changes_no_bit(tmp_path):
    calls = []

    class Counted(Toy):
        def build_model(self):
            model = super().build_model()
            model.blocks[1][0].register_forward_pre_hook(lambda module, _: calls.append(module.training))
            return model

    options = {"options": {"batchnorm": True, "dropout": 0.2}, "train.epochs": 1}
    result = fit(toy_config(tmp_path / "a", {**options, "task": Counted, "train.activation_checkpointing": "blocks.*"}))
    assert sum(calls) == 2 * 8
    assert same_bits(final_weights(result), final_weights(fit(toy_config(tmp_path / "b", options))))
    with pytest.raises(InputError, match="no module 'Sequental'; did you mean 'Sequential'"):
        fit(toy_config(tmp_path / "c", {"train.activation_checkpointing": "Sequental"}))


@pytest.mark.parametrize("build", [Net, lambda: nn.Sequential(nn.Linear(WIDTH, 2))], ids=["own", "torch's"])
def test_compile_sends_the_model_through_the_backend_and_keeps_its_keys(tmp_path, build):
    class Built(Toy):
        def build_model(self):
            return build()

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    result = fit(toy_config(tmp_path, {"train.compile": {"backend": backend}, "train.epochs": 1}, task=Built))
    assert graphs
    build().load_state_dict(weights(result.weights))


@pytest.mark.parametrize("style", ["espnet", "hugging_face"])
def test_a_model_that_returns_its_own_loss_needs_no_step(tmp_path, style):
    class Output:
        def __init__(self, loss):
            self.loss = loss

    class OwnLoss(Net):
        def forward(self, speech, label, mask=None):
            loss = nn.functional.cross_entropy(super().forward(speech), label)
            stats = {"loss": loss.detach()[None], "absent": None, "picture": speech}
            return (loss[None], stats, torch.tensor([len(label)])) if style == "espnet" else Output(loss)

    class NoStep(Task):
        def build_model(self):
            return OwnLoss()

    result = fit(toy_config(tmp_path / "a", task=NoStep))
    assert same_bits(final_weights(result), final_weights(fit(toy_config(tmp_path / "b"))))
    assert list(result.history[0]["train"]) == ["loss"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda logits: logits, r"one number, but it is a tensor of shape \(12, 2\)"),
        (lambda logits: None, "but it is None"),
        (lambda logits: (logits.sum(), 0.5), "must be a dict"),
        (lambda logits: logits.sum().detach(), "no gradient"),
    ],
)
def test_a_wrong_return_value_is_explained(tmp_path, returned, message):
    class Wrong(Toy):
        def step(self, model, batch):
            return returned(model(batch["speech"]))

    with pytest.raises(InputError, match=message):
        fit(toy_config(tmp_path, task=Wrong))


def test_a_run_by_steps_ends_inside_an_epoch_and_validates_there(tmp_path):
    result = fit(toy_config(tmp_path, {"train.epochs": None, "train.steps": 19, "train.valid_every": 2}))
    assert [(line["step"], "valid" in line) for line in result.history] == [(8, False), (16, True), (19, True)]


def test_only_saved_epochs_rank(tmp_path):
    result = fit(toy_config(tmp_path, {"train.epochs": 5, "checkpoint.every_epochs": 2, "checkpoint.nbest": 3}))
    assert sorted(result.averages["valid.loss.ave_3best"].epochs) == [2, 4, 5]
    assert [line["epoch"] for line in result.history] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        ({"name": "steplr", "step_size": 1, "gamma": 0.5}, [1e-2, 5e-3, 2.5e-3]),
        ({"name": "ReduceLROnPlateau", "patience": 0, "metric": "valid.loss:max"}, [1e-2, 1e-2, 1e-3]),
    ],
)
def test_schedules_move_per_epoch_or_on_a_metric(tmp_path, scheduler, rates):
    class Rates(Recorder):
        def before_train_iter(self, run):
            self.batches.append(run.optimizer.param_groups[0]["lr"])

    hook = Rates()
    fit(toy_config(tmp_path, {"train.scheduler": scheduler}), hook)
    assert hook.batches == pytest.approx([rate for rate in rates for _ in range(8)])


def test_a_task_builds_its_own_optimizer_and_scheduler(tmp_path):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.2)

    def decay(optimizer, total_steps=24):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_steps)

    class Own(Toy):
        def build_optimizer(self, model):
            return sgd(model.parameters())

        def build_scheduler(self, optimizer, total_steps):
            return decay(optimizer, total_steps)

    recorder = Recorder()
    result = fit(toy_config(tmp_path, task=Own), recorder)
    assert same_bits(final_weights(result), plain_loop(recorder.batches, sgd, toy_loss, make_scheduler=decay))
