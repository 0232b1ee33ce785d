"""The loop's batches, read through one stream that runs ahead across epochs."""

import time
from collections import deque
from collections.abc import Generator, Iterator

import torch

from raytrain.data.feed import Batch, Feed, Share, Span
from raytrain.errors import RunError
from raytrain.loop.cursor import Cursor
from raytrain.loop.timetable import Timetable
from raytrain.parallel.micro_batches import on_device

# Counting an epoch's steps takes a pass over the index where widths are drawn, so looking ahead is bounded.
LOOK_AHEAD_SECONDS = 2.0
LOOK_AHEAD_SPANS = 2000


def take(stream: Iterator[Batch], span: Span) -> Iterator[Batch]:
    """The next batches of `stream`, which must be those of `span`."""
    for step in range(span.start, span.stop):
        batch = next(stream, None)
        if batch is None or batch.step != step:
            got = "ended" if batch is None else f"gave step {batch.step}"
            raise RunError(f"the data stream {got} where step {step} of epoch {span.epoch} was due")
        yield batch


class Loader:
    """Keeps one stream open across epochs and validations, and opens another only if the run leaves its timetable."""

    def __init__(self, feed: Feed, timetable: Timetable, share: Share, device: torch.device) -> None:
        self._feed, self._timetable, self._share, self._device = feed, timetable, share, device
        self._stream: Generator[Batch, None, None] | None = None
        self._coming: deque[Span] = deque()

    def read(self, cursor: Cursor, stop: int) -> Iterator[Batch]:
        """The batches from the cursor up to step `stop` of its phase, or up to a step that is passed over."""
        if cursor.position >= stop:
            return
        spans = self._timetable.spans(cursor)
        span = next(spans)
        if not self._coming or self._coming[0] != span:
            self._open(span, spans)
        assert self._stream is not None
        for batch in take(self._stream, span):
            if batch.step == span.stop - 1:
                self._coming.popleft()
            yield batch

    def _open(self, first: Span, later: Iterator[Span]) -> None:
        self.close()
        self._coming.append(first)
        deadline = time.monotonic() + LOOK_AHEAD_SECONDS
        for span in later:
            self._coming.append(span)
            if len(self._coming) >= LOOK_AHEAD_SPANS or time.monotonic() > deadline:
                break
        self._stream = on_device(self._feed(list(self._coming), self._share), self._device)

    def close(self) -> None:
        self._coming.clear()
        if self._stream is not None:
            self._stream.close()
            self._stream = None
