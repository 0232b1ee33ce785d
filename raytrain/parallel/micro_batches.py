"""From a batch's arrays to tensors on the worker's device, and from a share to micro-batches."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from raytrain.data.feed import Batch

T = TypeVar("T")
_ALIGNMENT = 64
_TOGETHER = 32  # batches made into tensors in one go: after a step, that code has to come back into the cache


class MicroBatch(NamedTuple):
    slots: range  # of the global batch; none for a filler that only keeps collectives in step
    fields: dict[str, Any]


def to_tensors(fields: dict[str, Any], device: torch.device | None = None) -> dict[str, Any]:
    """Arrays as tensors, without a copy unless `device` asks for one. Text stays in lists."""
    tensors = {name: torch.from_numpy(value) if type(value) is np.ndarray else value for name, value in fields.items()}
    if device is None:
        return tensors
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in tensors.items()}


def micro_batches(batch: Batch, size: int | None) -> list[MicroBatch]:
    rows = len(batch.slots)
    if rows and (not size or rows <= size):
        return [MicroBatch(batch.slots, {name: _aligned(value) for name, value in batch.fields.items()})]
    cuts = [slice(start, start + (size or rows)) for start in range(0, rows, size or 1)]
    return [
        MicroBatch(batch.slots[cut], {name: _rows(value, cut) for name, value in batch.fields.items()}) for cut in cuts
    ]


def _rows(value: Any, cut: slice) -> Any:
    """Detached, or a step that writes a parameter into its rows would tie the next micro-batch to its graph."""
    return _aligned(value[cut].detach()) if isinstance(value, torch.Tensor) else value[cut]


def _aligned(value: Any) -> Any:
    """BLAS kernels sum in an order that depends on the address, and a row's address depends on how it was read."""
    if type(value) is torch.Tensor and value.dtype is not torch.int64 and value.data_ptr() % _ALIGNMENT:
        return value.clone()
    return value


def on_device(batches: Generator[Batch, None, None], device: torch.device) -> Generator[Batch, None, None]:
    """`batches` as tensors. For a GPU, a thread pins and copies the next ones while this one is computed."""
    with closing(batches):
        if device.type != "cuda":
            target, most = (None, _TOGETHER) if device.type == "cpu" else (device, 0)
            for first in batches:
                together = first, *islice(batches, min(first.at_hand, most))
                yield from [batch._replace(fields=to_tensors(batch.fields, target)) for batch in together]
            return
        with closing(read_ahead(_copy_to_gpu(batches, device))) as copies:
            for batch, copied in copies:
                stream = torch.cuda.current_stream(device)
                stream.wait_event(copied)
                for value in batch.fields.values():
                    if isinstance(value, torch.Tensor):
                        value.record_stream(stream)
                yield batch


def _copy_to_gpu(batches: Iterator[Batch], device: torch.device) -> Iterator[tuple[Batch, Any]]:
    torch.cuda.set_device(device)
    stream = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(stream):
            fields = {
                name: value.pin_memory().to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
                for name, value in to_tensors(batch.fields).items()
            }
        yield batch._replace(fields=fields), stream.record_event()


def read_ahead(items: Iterator[T], depth: int = 4) -> Generator[T, None, None]:
    """`items`, made by a thread that keeps `depth` ahead. Its exception is raised where its item would have come."""
    with ThreadPoolExecutor(1, "raytrain-read-ahead") as thread:
        coming = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
