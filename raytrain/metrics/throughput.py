"""How much a training step gets done: its seconds of audio, and its share of what the devices could compute."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from raytrain.config import Config
from raytrain.data.split import Split
from raytrain.metrics.flops import FlopCounter, known_peak
from raytrain.metrics.meter import Meter
from raytrain.parallel.process_group import ProcessGroup

_NOT_COUNTING = nullcontext()


class Throughput:
    """The main worker takes the size of each global batch from the plan, so no device and no other worker is asked.

    Operations are counted once, in an epoch's first step, and scaled by each batch's padded size. The count is a part
    of the checkpoint, so a resumed run counts at no other step than an unbroken one.
    """

    def __init__(self, config: Config, split: Split, group: ProcessGroup, meter: Meter) -> None:
        self._split, self._group, self._meter = split, group, meter
        peaks = group.gather(_peak_tflops(config, group.device))
        self._peak = sum(peaks) * 1e12 if all(peaks) else 0.0
        self._flops_per_sample: float | None = None
        self._may_count = False
        self._sizes: Iterator[tuple[float, int]] = iter(())

    def begin(self, epoch: int, start: int, stop: int) -> None:
        """These steps of `epoch` come next."""
        self._may_count = start == 0 and bool(self._peak) and self._flops_per_sample is None
        if self._group.rank == 0 and (self._peak or self._split.layout.sample_rate):
            self._sizes = self._planned(epoch, start, stop)

    def step(self) -> AbstractContextManager[None]:
        """Wraps each of those steps."""
        seconds, samples = next(self._sizes, (0.0, 0))
        if self._may_count:
            return self._counting(seconds, samples)
        if samples:
            self._add(seconds, samples)
        return _NOT_COUNTING

    def pass_over(self) -> None:
        """In place of `step`, for one that is not taken."""
        self._may_count = False
        next(self._sizes, None)

    def state_dict(self) -> float | None:
        return self._flops_per_sample

    def load_state_dict(self, state: float | None) -> None:
        self._flops_per_sample = state

    @contextmanager
    def _counting(self, seconds: float, samples: int) -> Iterator[None]:
        self._may_count = False
        with FlopCounter() as counter:
            yield
        self._flops_per_sample = self._group.sum(counter.flops) / max(samples, 1)
        if samples:
            self._add(seconds, samples)

    def _add(self, seconds: float, samples: int) -> None:
        self._meter.add_work(seconds, samples * (self._flops_per_sample or 0) / self._peak if self._peak else 0.0)

    def _planned(self, epoch: int, start: int, stop: int) -> Iterator[tuple[float, int]]:
        """Each step's seconds of audio without padding, and its samples with it."""
        main, rate = self._split.layout.main, self._split.layout.sample_rate
        for steps in self._split.measured(epoch, start, stop):
            rows = np.diff(steps.chunks.edges)
            seconds = (
                np.add.reduceat(steps.lengths[main], steps.chunks.edges[:-1]) / rate if main and rate else 0 * rows
            )
            yield from zip(seconds.tolist(), (rows * steps.widths[main] if main else rows).tolist(), strict=True)


def _peak_tflops(config: Config, device: torch.device) -> float:
    """This worker's, or 0. The makers' figures are for half precision, and autotuned kernels hide their operations."""
    train = config.train
    if train.peak_tflops or device.type != "cuda" or train.precision == "fp32" or "autotune" in str(train.compile):
        return train.peak_tflops or 0.0
    return (known_peak(torch.cuda.get_device_name(device)) or 0.0) * config.cluster.gpus_per_worker
