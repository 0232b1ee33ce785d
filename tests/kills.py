"""A run that dies in this process, as it would under SIGKILL."""

import pytest

from raytrain import Hook, Priority, Trainer
from raytrain.display import show_nothing


class Killed(BaseException):
    pass


class KillAt(Hook):
    """Dies after `step`. With `sudden`, no other hook gets to clean up."""

    priority = Priority.HIGHEST

    def __init__(self, step, sudden=True):
        self.step, self.sudden = step, sudden

    def after_train_iter(self, run):
        if run.step == self.step:
            raise Killed

    def on_exception(self, run):
        if self.sudden:
            raise run.exception


def train(config, *hooks, **settings):
    return Trainer(config, hooks, **{"show": show_nothing, **settings}).train()


def train_with_kills(config, steps, sudden=True):
    """To the end, dying once after each of `steps`."""
    for step in steps:
        with pytest.raises(Killed):
            train(config, KillAt(step, sudden))
    train(config)
