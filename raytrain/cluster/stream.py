"""A worker's Feed: its own ordered Ray Data pipeline of ready blocks."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import ray

from raytrain.cluster.budget import Reading
from raytrain.cluster.failures import Failure, Relayed, first_line
from raytrain.cluster.messages import DataTaskLost, Printed
from raytrain.cluster.pieces import after, pieces
from raytrain.cluster.pipeline import opened, run_in_order
from raytrain.data.feed import Batch, Share, Span
from raytrain.errors import RunError

if TYPE_CHECKING:
    from raytrain.data.split import Data

# An execution's start-up grows with its tasks. One spans many epochs, and the next starts while its blocks last.
TASKS_PER_EXECUTION = 100
READY_BLOCKS = 4


@dataclass(frozen=True)
class Stream:
    data: Data
    parcel: ray.ObjectRef  # the same data, for the tasks
    reading: Reading
    send: Callable[[Any], None]  # to the driver
    waits: Callable[[bool], None] = lambda waiting: None  # told when a wait for data begins and ends

    def __call__(self, spans: Sequence[Span], share: Share) -> Generator[Batch, None, None]:
        ready: queue.Queue[Any] = queue.Queue(READY_BLOCKS)
        closed = threading.Event()
        fetching = partial(_fetch, self._blocks(spans, share), ready, closed)
        threading.Thread(target=fetching, name="raytrain-stream", daemon=True).start()
        try:
            for span in spans:
                step = span.start
                while step < span.stop:
                    self.waits(True)
                    item = ready.get()
                    self.waits(False)
                    if isinstance(item, BaseException):
                        raise item
                    place, block = item
                    if (*place, block.first_step) != (span.training, span.epoch, step):
                        raise RunError(f"Ray Data gave step {block.first_step} of {place} for step {step} of {span}")
                    yield from block.batches()
                    step += len(block)
        finally:
            closed.set()

    def _blocks(self, spans: Sequence[Span], share: Share) -> Generator[Any, None, None]:
        """Every block in order. After a lost task, a new execution goes on from the first step not yet handed over."""
        sizes = {True: self.data.train.step_bytes(), False: self.data.valid.step_bytes() if self.data.valid else 0}
        steps = 0
        while True:
            parts = pieces(
                after(spans, steps), lambda training: sizes[training] / share.world_size, self.reading.task_bytes
            )
            try:
                while tasks := [
                    partial(_read, self.parcel, part, share) for part in islice(parts, TASKS_PER_EXECUTION)
                ]:
                    for item in run_in_order(tasks, self.reading):
                        if isinstance(item, Failure):
                            raise Relayed(item)
                        if isinstance(item, Printed):
                            self.send(item)
                        else:
                            steps += len(item[1])
                            yield item
                raise RunError(f"Ray Data ended after {steps} steps, before the run's last")
            except ray.exceptions.RayError as error:
                self.send(DataTaskLost(first_line(error)))  # the driver counts them, and ends the run at too many


def _fetch(blocks: Generator[Any, None, None], ready: queue.Queue[Any], closed: threading.Event) -> None:
    def hand_over(item: Any) -> bool:
        while not closed.is_set():
            with contextlib.suppress(queue.Full):
                ready.put(item, timeout=0.5)
                return True
        return False

    try:
        with contextlib.closing(blocks):
            all(map(hand_over, blocks))
    except Exception as error:
        hand_over(error)


def _read(parcel: ray.ObjectRef, spans: list[Span], share: Share) -> Iterator[Any]:
    data: Data = opened(parcel)
    for span in spans:
        for block in data.split(span).blocks(span, share):
            yield (span.training, span.epoch), block
