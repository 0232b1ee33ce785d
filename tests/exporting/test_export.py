import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from raytrain import InputError, RunError, Task, Trainer, export
from raytrain.display import show_nothing
from tests.toy import WIDTH, Net, Toy, toy_config, weights

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Filter(nn.Module):
    """Takes any length and a batch's ids, and has tied weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(1, 1, 3), nn.Conv1d(1, 1, 3)
        self.second.weight = self.first.weight

    def forward(self, speech, speech_lengths, utt_id=None):
        energy = self.second(self.first(speech[:, None]).tanh()).square().sum((1, 2)) / speech_lengths
        return energy.mean(), {"peak": energy.max()}


class Filtering(Task):
    def build_model(self):
        return Filter()


class ThroughAMethod(Toy):
    def step(self, model, batch):
        return super().step(model.forward, batch)


class WithInputs(ThroughAMethod):
    def export_inputs(self, model, batch):
        return {"speech": batch["speech"]}


class Miscounting(Net):
    """Its answers depend on something that no file holds."""

    calls = 0

    def forward(self, speech):
        Miscounting.calls += 1
        return super().forward(speech) * Miscounting.calls


class Unfaithful(Toy):
    def build_model(self):
        return Miscounting()


def trained(folder, task):
    Trainer(toy_config(folder, {"train.epochs": 1}, task=task), show=show_nothing).fit()
    return folder / "run"


def loaded(model, run):
    model.load_state_dict(weights(run / "valid.loss.ave.pth"))
    return model.eval()


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("toy"), Toy)


@pytest.fixture(scope="module")
def filtering(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("filtering"), Filtering)


def test_safetensors_holds_tied_weights_under_both_names(filtering):
    path = export(filtering, "safetensors", task=Filtering)
    assert path == f"{filtering}/valid.loss.ave.safetensors"
    torch.testing.assert_close(load_file(path), weights(filtering / "valid.loss.ave.pth"), rtol=0, atol=0)


def test_pt2_frees_the_batch_axis_and_keeps_the_width_that_the_model_needs(toy, tmp_path):
    shown, speech = [], torch.randn(7, WIDTH)
    program = torch.export.load(export(toy, "pt2", out=tmp_path / "net.pt2", show=shown.append))
    assert shown[-1].text == f"input speech: [any, {WIDTH}]"
    assert torch.equal(program.module()(speech), loaded(Net(), toy)(speech))


def test_pt2_frees_the_time_axis_and_takes_only_the_tensors(filtering):
    inputs = torch.randn(5, 301), torch.full((5,), 301)
    program = torch.export.load(export(filtering, "pt2", task=Filtering))
    torch.testing.assert_close(program.module()(*inputs), loaded(Filter(), filtering)(*inputs))


def test_onnx_runs_on_other_sizes_under_the_models_own_names(filtering):
    runtime = pytest.importorskip("onnxruntime")
    speech, lengths = torch.randn(1, 301), torch.full((1,), 301)
    session = runtime.InferenceSession(export(filtering, "onnx", task=Filtering), providers=["CPUExecutionProvider"])
    outputs = session.run(["output_0", "output_1_peak"], {"speech": speech.numpy(), "speech_lengths": lengths.numpy()})
    loss, stats = loaded(Filter(), filtering)(speech, lengths)
    assert outputs == pytest.approx([loss.item(), stats["peak"].item()], rel=1e-4)


def test_onnx_does_not_call_an_axis_free_that_the_model_needs_fixed(toy, tmp_path):
    shown = []
    export(toy, "onnx", out=tmp_path, show=shown.append)
    assert shown[-1].text == f"input speech: [any, {WIDTH}]"


def test_a_step_that_never_calls_the_model_needs_export_inputs_for_a_graph(toy, tmp_path):
    with pytest.raises(InputError, match=r"never calls the model itself.*export_inputs"):
        export(toy, "pt2", out=tmp_path, task=ThroughAMethod)
    export(toy, "safetensors", "1epoch.pth", out=tmp_path, task=ThroughAMethod)
    export(toy, "pt2", "1epoch.pth", out=tmp_path, task=WithInputs)
    assert sorted(os.listdir(tmp_path)) == ["1epoch.pt2", "1epoch.safetensors"]


@pytest.mark.parametrize("format", ["safetensors", "pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_file_that_answers_otherwise_than_the_model_is_not_written(toy, tmp_path, format):
    (tmp_path / f"model.{format}").write_text("an earlier export")
    with pytest.raises(RunError, match=r"nothing was written.* differs from the model's by"):
        export(toy, format, out=tmp_path / f"model.{format}", task=Unfaithful)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["an earlier export"]


def test_a_wrong_format_or_a_name_that_would_replace_the_runs_weights_is_refused(toy):
    with pytest.raises(InputError, match="did you mean 'onnx'"):
        export(toy, "onx")
    with pytest.raises(InputError, match=r"should end with \.pt2"):
        export(toy, "pt2", out=toy / "1epoch.pth")
