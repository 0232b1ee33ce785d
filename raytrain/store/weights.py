"""Weight files: `.pth` and `.safetensors`, memory-mapped, and never a way to run code."""

import json
import os
import pickle
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch

from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.store.atomic import BLOCK_BYTES, write_atomic

_WRAPPERS = ("state_dict", "model", "model_state_dict")  # where other trainers' checkpoints keep the weights
_SAFETENSORS_TYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip


def load_weights(location: str | os.PathLike[str] | Location) -> dict[str, torch.Tensor]:
    """A state dict on the CPU. It stays valid if the file is deleted or replaced afterwards."""
    location = Location.of(location)
    if location.is_dir():
        raise InputError(f"{location} is a folder; name a .pth or .safetensors file")
    try:
        with local_file(location) as path:
            state = _read(path)
    except FileNotFoundError:
        raise InputError(f"{location}: weights file not found") from None
    except PermissionError as error:
        raise InputError(f"cannot read {location}: {error.strerror}") from None
    except Exception as error:  # a damaged file fails in whichever way the bytes lead the parser
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{location} holds a Python object ({needed[1]}), and loading it could run code; "
                "save only the weights, with torch.save(model.state_dict(), ...)"
            ) from None
        reason = f" ({error})" if isinstance(error, OSError) else ""
        raise InputError(f"{location} is damaged, or is not a .pth or .safetensors file{reason}") from None
    return _state_dict_in(state, location)


def save_weights(location: Location, state: Mapping[str, Any]) -> None:
    """Write atomically, as safetensors if the name ends so, else as `torch.save` does."""
    if location.name.lower().endswith(".safetensors"):
        write_atomic(location, lambda file: _write_safetensors(state, file, location))
    else:
        write_atomic(location, lambda file: torch.save(state, file))


@contextmanager
def local_file(location: Location) -> Iterator[str]:
    """A path that can be memory-mapped: the file's own, or a download's, which the mapping outlives."""
    if location.is_local:
        yield location.path
        return
    with location.open() as source, tempfile.NamedTemporaryFile(prefix="raytrain-") as file:
        shutil.copyfileobj(source, file, BLOCK_BYTES)
        file.flush()
        yield file.name


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        head = file.read(9)
    is_zip = head.startswith(b"PK\x03\x04")
    if not is_zip and head[8:] == b"{":
        from safetensors.torch import load_file

        return load_file(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)  # the old format cannot be mapped


def _state_dict_in(state: Any, location: Location) -> dict[str, torch.Tensor]:
    if isinstance(state, dict):
        for name in _WRAPPERS:
            if isinstance(state.get(name), dict):
                return _state_dict_in(state[name], location)
        if all(isinstance(key, str) for key in state) and any(torch.is_tensor(value) for value in state.values()):
            return state
    raise InputError(f"{location} holds no state dict; save one with torch.save(model.state_dict(), ...)")


def _write_safetensors(state: Mapping[str, Any], file: BinaryIO, location: Location) -> None:
    # The library refuses tied tensors, and writes to a stream only by way of a copy of the whole model in memory.
    for key, value in state.items():
        if not torch.is_tensor(value) or value.dtype not in _SAFETENSORS_TYPES or value.layout != torch.strided:
            raise InputError(f"{location}: safetensors cannot hold '{key}'; write a .pth file instead")
    keys = sorted(state, key=lambda key: -state[key].element_size())  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        tensor = state[key]
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": _SAFETENSORS_TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for key in keys:
        if state[key].numel():
            flat = state[key].detach().cpu().resolve_conj().contiguous().view(-1)
            file.write(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
