import math

import pytest

from raytrain import Hook, InputError, Priority
from raytrain.store.folder import RunFolder
from tests.kills import KillAt, Killed, train
from tests.toy import toy_config


class Scores(Hook):
    """Reports the given values as `valid.wer`, one an epoch."""

    priority = Priority.HIGHEST

    def __init__(self, values):
        self.values = values

    def after_val_epoch(self, run):
        run.metrics["valid.wer"] = self.values[run.epoch - 1]


def stopping(tmp_path, epochs, more=None, **arguments):
    hook = {"name": "early_stop", "patience": 2, "metric": "valid.wer:min", **arguments}
    return toy_config(
        tmp_path, {"hooks": [hook], "train.threads": 1, "train.epochs": epochs, "data.epoch_steps": 1, **(more or {})}
    )


@pytest.mark.parametrize(
    ("values", "arguments", "more", "last"),
    [
        ([5, 6, 4, 4, 7, 1, 0], {}, {}, 5),
        ([5, 6, 4, 4, 7, 1, 0], {"metric": "valid.wer:max"}, {}, 4),
        ([5, 6, 4, 4, 7, 1, 0], {"metric": None}, {"checkpoint.best": "valid.wer:max"}, 4),
        ([5, 4.9, 4.8, 4.7, 1], {"min_delta": 0.5}, {}, 3),
        ([math.nan, 5, math.nan, math.nan, 1], {}, {}, 4),
        ([0, 5, 0, 6, 0, 6, 0, 1], {}, {"train.valid_every": 2}, 6),
    ],
)
def test_the_run_ends_when_patience_measurements_in_a_row_are_no_better(tmp_path, values, arguments, more, last):
    config = stopping(tmp_path, len(values), more, **arguments)
    train(config, Scores(values))
    assert RunFolder(config.output).read_history()[-1]["epoch"] == last


def test_patience_is_not_renewed_by_a_resume(tmp_path):
    config, scores = stopping(tmp_path, 6), Scores([1, 2, 2, 2, 2, 2])
    with pytest.raises(Killed):
        train(config, scores, KillAt(3))
    train(config, scores)
    assert len(RunFolder(config.output).read_history()) == 3


def test_a_score_that_does_not_exist_is_named_with_those_that_do(tmp_path):
    with pytest.raises(InputError, match=r"there is no valid\.wer; the scores are .*valid\.acc"):
        train(stopping(tmp_path, 3))
