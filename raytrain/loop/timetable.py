"""What lies ahead of a run: its epochs, their steps and their validations, all known from the plan."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from math import inf

from raytrain.config.steps import StepSet
from raytrain.config.train import TrainConfig
from raytrain.data.feed import Span
from raytrain.data.split import Data
from raytrain.errors import InputError
from raytrain.loop.cursor import Cursor, is_last
from raytrain.phase import TRAIN

MAX_COUNTED_EPOCHS = 1_000_000


class Timetable:
    def __init__(self, train: TrainConfig, data: Data, variants: Iterable[str]) -> None:
        self._train, self._data = train, data
        self.skipped = StepSet(train.skip_steps)
        self.validation = {
            variant: [replace(phase, variant=variant) for phase in data.valid_phases()] for variant in (None, *variants)
        }
        """The phases of one validation, in order, for each variant of the weights."""
        self.valid_phases = [phase for phases in self.validation.values() for phase in phases]

    def epoch_steps(self, epoch: int, steps_before: int) -> int:
        steps = self._data.split(TRAIN).steps(epoch)
        return steps if self._train.steps is None else max(0, min(steps, self._train.steps - steps_before))

    def validates(self, epoch: int, step: int, stopping: bool) -> bool:
        return bool(self.valid_phases) and self.is_due(self._train.valid_every, epoch, step, stopping)

    def is_due(self, every: int, epoch: int, step: int, stopping: bool) -> bool:
        """Whether `epoch` is a multiple of `every`, or the last."""
        return stopping or epoch % every == 0 or is_last(self._train, epoch, step)

    def length(self) -> tuple[int, int]:
        """The epochs and the steps of the whole run."""
        train, epoch, step = self._train, 0, 0
        if (
            min(train.last_epoch or inf, train.steps // self.epoch_steps(1, 0) if train.steps else inf)
            > MAX_COUNTED_EPOCHS
        ):
            raise InputError(
                f"a schedule that follows the run's length can have {MAX_COUNTED_EPOCHS:,} epochs at most; lower "
                "train.epochs or train.steps, or make epochs longer with data.epoch_steps"
            )
        while not is_last(self._train, epoch, step):
            epoch += 1
            step += self.epoch_steps(epoch, step)
        return epoch, step

    def spans(self, cursor: Cursor) -> Iterator[Span]:
        """All that is left to read from a cursor inside an epoch, unless a hook ends the run sooner."""
        step, phase, position, stopping = cursor.step, cursor.under_way, cursor.position, cursor.stopping
        for epoch in count(cursor.epoch):
            if phase != TRAIN:
                assert phase is not None
                due = self.valid_phases[self.valid_phases.index(phase) :]
            else:
                if not stopping and position < (stop := self.epoch_steps(epoch, step - position)):
                    before = step - position
                    for first, last in self.skipped.gaps(step + 1, before + stop):
                        yield Span(TRAIN, epoch, first - 1 - before, last - before)
                    step += stop - position
                due = self.valid_phases if self.validates(epoch, step, stopping) else []
            for each in due:
                start, stop = position if each == phase else 0, self._data.split(each).steps(epoch)
                if start < stop:
                    yield Span(replace(each, variant=None), epoch, start, stop)
            if stopping or is_last(self._train, epoch, step):
                return
            phase, position = TRAIN, 0
