import runpy
from pathlib import Path

import pytest

from raytrain import Trainer
from raytrain.display import show_nothing
from tests.kills import KillAt, Killed
from tests.reporting.pages import Page
from tests.toy import toy_config


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/api/search.py"))


def test_the_hook_keeps_its_count_through_a_kill(tmp_path, script):
    config = toy_config(tmp_path, {"train.epochs": 9})
    with pytest.raises(Killed):
        Trainer(config, [script["StopWhenGood"](0.0, times=3), KillAt(20)], show=show_nothing).fit()
    result = Trainer(config, [script["StopWhenGood"](0.0, times=3)], show=show_nothing).fit()
    assert len(result.history) == 3


@pytest.mark.slow
@pytest.mark.ray
def test_the_tuner_gives_a_winner_that_the_report_puts_first(tmp_path, script, ray_cluster):
    result = script["search"](toy_config(tmp_path))
    assert len(result.trials) == 3 and Path(result.weights).is_file()
    assert result.best.score == min(trial.score for trial in result.trials)
    assert Page(result.output).rows[1][:2] == [result.best.trial, f"{result.best.score:.5g}"]
