"""The GPU paths, without Ray: each needs one CUDA device."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.fault_checks import differences, outcome
from raytrain import Hook, InputError, Task, Trainer
from raytrain.cluster.train import in_process
from raytrain.display import show_nothing
from raytrain.parallel.process_group import ProcessGroup
from tests.devices import DEVICE, GPU_TESTS, needs_cuda
from tests.optim.gans import gan_config
from tests.toy import WIDTH, StepWatch, final_weights, fit, same_bits, toy_config, toy_table

pytestmark = GPU_TESTS
ON_GPU = {"cluster.device": DEVICE, "options": {"batchnorm": True, "dropout": 0.1}}
GRAPHED = {"train.compile": {"mode": "reduce-overhead"}, "data.micro_batch_size": 4}
ON_CUDA = pytest.param(GRAPHED, marks=needs_cuda)


@pytest.fixture
def one_rank_nccl(tmp_path, monkeypatch):
    """In-process runs go through a real NCCL group."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if DEVICE == "gpu":
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if DEVICE == "gpu" else "gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    with mock.patch.object(in_process, "ProcessGroup", lambda device: ProcessGroup(device, distributed=True)):
        yield
    dist.destroy_process_group()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_each_strategy_and_precision_learns_and_resumes_to_the_same_bits(tmp_path, one_rank_nccl, strategy, precision):
    overrides = ON_GPU | {"train.strategy": strategy, "train.precision": precision, "data.micro_batch_size": 6}
    unbroken = fit(toy_config(tmp_path / "a", overrides))
    assert unbroken.history[-1]["valid"]["acc"] > 0.9
    config, watch = toy_config(tmp_path / "b", overrides), StepWatch(11)
    assert not Trainer(config, [watch], show=show_nothing).train(watch.reached)
    resumed = fit(config)
    assert same_bits(final_weights(resumed), final_weights(unbroken))
    assert all(tensor.is_cpu for tensor in final_weights(resumed).values())


@pytest.mark.parametrize(
    "more",
    [{}, {"train.exact": True, "data.micro_batch_size": 4}, {"train.compile": True, "train.peak_tflops": 1}, ON_CUDA],
    ids=str,
)
def test_the_gpu_gives_the_cpus_result(tmp_path, more):
    sgd = {"train.optimizer": {"name": "sgd", "lr": 0.1}}
    on_gpu = fit(toy_config(tmp_path / "a", sgd | more | {"cluster.device": DEVICE}))
    on_cpu = fit(toy_config(tmp_path / "b", sgd))
    torch.testing.assert_close(final_weights(on_gpu), final_weights(on_cpu), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("more", [{}, {"train.strategy": "fsdp2"}, ON_CUDA], ids=str)
def test_several_optimizers_give_the_cpus_result(tmp_path, one_rank_nccl, more):
    on_gpu = fit(gan_config(tmp_path / "a", more | {"cluster.device": DEVICE}))
    with mock.patch.object(in_process, "ProcessGroup", ProcessGroup):
        on_cpu = fit(gan_config(tmp_path / "b"))
    torch.testing.assert_close(final_weights(on_gpu), final_weights(on_cpu), atol=1e-2, rtol=1e-2)


@needs_cuda
def test_a_step_that_logs_nothing_never_waits_for_the_gpu(tmp_path, one_rank_nccl):
    class NoSync(Hook):
        steps = 0

        def before_train_iter(self, run):
            assert run.batch["speech"].is_cuda
            torch.cuda.set_sync_debug_mode("error" if run.step else "default")

        def after_train_iter(self, run):
            torch.cuda.set_sync_debug_mode("default")
            self.steps += 1

        on_exception = after_train_iter

    hook = NoSync()
    fit(toy_config(tmp_path, ON_GPU | {"train.precision": "fp16", "train.clip_norm": 1.0, "train.epochs": 1}), hook)
    assert hook.steps == 8


def test_windows_read_late_and_a_counted_step_change_neither_logs_nor_bits(tmp_path):
    settings = ON_GPU | {"hooks": [{"name": "jsonl", "interval": 3}]}
    fit(toy_config(tmp_path / "a", settings | {"train.peak_tflops": 1}))
    fit(toy_config(tmp_path / "b", settings), StepWatch(None))  # with a hook of the user's, no window is late
    assert differences(tmp_path / "a/run", outcome(tmp_path / "b/run")) == []


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_the_search_scores_averages_as_on_the_cpu(tmp_path, one_rank_nccl, strategy):
    settings = {"train.optimizer": {"name": "sgd", "lr": 0.1}, "options.batchnorm": True, "hooks": ["step_average"]}
    settings |= {"checkpoint": {"search": True, "keep": "all", "refresh_batchnorm": 3}}
    fit(toy_config(tmp_path / "a", settings | {"cluster.device": DEVICE, "train.strategy": strategy}))
    with mock.patch.object(in_process, "ProcessGroup", ProcessGroup):
        fit(toy_config(tmp_path / "b", settings))
    on_gpu, on_cpu = (json.loads((tmp_path / run / "run/valid.loss.search.json").read_text())["tried"] for run in "ab")
    assert "steps" in {each["method"] for each in on_gpu}
    assert [each["score"] for each in on_gpu] == pytest.approx([each["score"] for each in on_cpu], abs=1e-3)


class Pooled(Task):
    def build_model(self):
        return torch.nn.Linear(1, 2)

    def step(self, model, batch):
        means = batch["speech"].sum(1) / batch["speech_lengths"]
        return torch.nn.functional.cross_entropy(model(means[:, None]), batch["label"])


def test_batches_by_length_give_the_cpus_result(tmp_path):
    table = toy_table(40, 0)
    table = table.set_column(1, "speech", [[row[: 5 + at % 30] for at, row in enumerate(table["speech"].to_pylist())]])
    settings = {"task": Pooled, "data": {"train": table, "batch_length": 200, "micro_batch_length": 80}}
    on_gpu = fit(toy_config(tmp_path / "a", settings | {"cluster.device": DEVICE}))
    on_cpu = fit(toy_config(tmp_path / "b", settings))
    torch.testing.assert_close(final_weights(on_gpu), final_weights(on_cpu), atol=1e-3, rtol=1e-3)


class Recurrent(Task):
    def build_model(self):
        return torch.nn.ModuleList([torch.nn.LSTM(1, 8, 2, dropout=0.1, batch_first=True), torch.nn.Linear(8, 3)])

    def step(self, model, batch):
        logits, labels = model[1](model[0](batch["speech"][..., None])[0]), batch["label"]
        if self.options.get("ctc"):
            lengths = torch.ones_like(labels)
            return torch.nn.functional.ctc_loss(
                logits.log_softmax(2).transpose(0, 1), labels[:, None] + 1, lengths * WIDTH, lengths
            )
        return torch.nn.functional.cross_entropy(logits.mean(1), labels)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_an_lstm_with_dropout_learns_and_resumes_to_the_same_bits(tmp_path, one_rank_nccl, strategy):
    overrides = {"task": Recurrent, "cluster.device": DEVICE, "train.strategy": strategy}
    unbroken = fit(toy_config(tmp_path / "a", overrides))
    assert unbroken.history[-1]["valid"]["loss"] < 0.8 * unbroken.history[0]["train"]["loss"]
    config, watch = toy_config(tmp_path / "b", overrides), StepWatch(11)
    assert not Trainer(config, [watch], show=show_nothing).train(watch.reached)
    assert same_bits(final_weights(fit(config)), final_weights(unbroken))


@needs_cuda
def test_exact_says_what_to_do_about_the_ctc_loss(tmp_path):
    exact = {"train.exact": True, "data.micro_batch_size": 4}
    with pytest.raises(InputError, match=r"ctc_loss\(log_probs.cpu"):
        fit(toy_config(tmp_path, exact | {"task": Recurrent, "options.ctc": True, "cluster.device": DEVICE}))
