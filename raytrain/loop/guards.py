"""Checks that stop a run which could only waste its time."""

from collections.abc import Sequence
from typing import Any

from raytrain.config.steps import StepSet
from raytrain.display import Line, show_nothing
from raytrain.errors import InputError, RunError
from raytrain.loop.cursor import Cursor, is_last
from raytrain.loop.run import Run
from raytrain.nbest.ranking import check_criteria, is_due
from raytrain.phase import Phase


def check_skipped(run: Run, passed_over: StepSet, scale_is_settling: bool) -> None:
    taken = sum(last - first + 1 for first, last in passed_over.gaps(run.step - run.epoch_step + 1, run.step))
    if run.metrics["skipped"] < max(taken, 1):
        return
    if not scale_is_settling or is_last(run.config.train, run.epoch, run.step):
        raise RunError(
            f"the gradient was not finite in any of the {taken} steps of epoch {run.epoch}, so all were "
            "skipped; look for NaN or inf in the data and the loss, or lower train.optimizer.lr"
        )
    if run.is_main:
        run.show(Line(f"epoch {run.epoch} only lowered fp16's loss scale", warning=True))


def check_new_scores(run: Run, line: dict[str, Any]) -> None:
    """A criterion is checked against the first line of history that should hold its score."""
    unchecked = [criterion for criterion in run.config.criteria if not is_due(run.history, criterion)]
    check_criteria(unchecked, line, run.show if run.is_main else show_nothing)


def check_phase(cursor: Cursor, valid_phases: Sequence[Phase]) -> None:
    if cursor.validating and (phase := cursor.under_way) and phase not in valid_phases:
        raise InputError(
            f"the run was paused inside {phase.key}{f' of the set {phase.set}' if phase.set else ''}, which this "
            "config does not have; let it end this epoch under its old config, and change that afterwards"
        )
