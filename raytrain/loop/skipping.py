"""`train.skip_steps`: steps that count, but whose batches are neither read nor trained on."""

from collections.abc import Iterator

from raytrain.config.steps import StepSet, range_text
from raytrain.data.feed import Batch
from raytrain.display import Line
from raytrain.loop.loader import Loader
from raytrain.loop.run import Run


def training_batches(run: Run, loader: Loader, skipped: StepSet) -> Iterator[Batch | None]:
    """The rest of the epoch, with None for each step that is passed over. The caller moves the cursor."""
    cursor = run.cursor
    while not cursor.stopping and (left := run.epoch_steps - cursor.position) > 0:
        if cursor.step + 1 not in skipped:
            yield from loader.read(cursor, run.epoch_steps)  # up to the next such step
            continue
        first, last = next(skipped.ranges(cursor.step + 1, cursor.step + left))
        if run.is_main:
            run.show(Line(f"passing over step{'s' * (first < last)} {range_text(first, last)} (train.skip_steps)"))
        yield from (None for _ in range(first, last + 1))
