import os

import pytest
import safetensors.torch
import torch

from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.store.weights import load_weights, save_weights

STATE = {"w": torch.arange(6.0).reshape(2, 3)}


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(STATE, path),
        lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
        lambda path: torch.save({"epoch": 3, "state_dict": STATE}, path),
        lambda path: torch.save({"model": STATE, "rng": torch.zeros(1)}, path),
        lambda path: safetensors.torch.save_file(STATE, path),
    ],
    ids=["plain", "old format", "wrapped", "beside other tensors", "safetensors"],
)
def test_weights_load_as_people_save_them_and_outlive_their_file(tmp_path, save):
    save(tmp_path / "model.bin")
    loaded = load_weights(tmp_path / "model.bin")
    os.remove(tmp_path / "model.bin")
    torch.testing.assert_close(loaded, STATE)


def test_a_pickled_object_is_refused_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": Trap()}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=r"a\.pth holds a Python object"):
        load_weights(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize("size", [0, 5, 30, -7])
def test_a_truncated_file_is_named(tmp_path, name, size):
    save_weights(Location.of(tmp_path / name), STATE)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_weights(tmp_path / name)


def test_a_missing_file_a_folder_and_a_bare_tensor_are_named(tmp_path):
    torch.save(torch.zeros(2), tmp_path / "tensor.pth")
    for name, message in [("gone.pth", "not found"), (".", "is a folder"), ("tensor.pth", "holds no state dict")]:
        with pytest.raises(InputError, match=message):
            load_weights(tmp_path / name)


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    kinds = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    state = {str(kind): torch.arange(3).to(kind) for kind in kinds}
    state |= {"w": STATE["w"], "tied": STATE["w"], "t": STATE["w"].T, "0d": torch.tensor(7), "é": torch.zeros(0, 2)}
    save_weights(Location.of(tmp_path / "a.safetensors"), state)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "a.safetensors"), state, rtol=0, atol=0)
    with pytest.raises(InputError, match="cannot hold 'extra'"):
        save_weights(Location.of(tmp_path / "a.safetensors"), {**state, "extra": {"a": 1}})
