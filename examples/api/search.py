"""The Python API: one run with a hook of your own, then a search with a Ray Tuner of your own."""

import argparse

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raytrain import Config, Hook, Trainer
from raytrain.tune import NBestCallback, trainable


class StopWhenGood(Hook):
    """Ends a run once its validation accuracy has reached `target` in `times` epochs, enough for an average."""

    def __init__(self, target, times):
        self.target, self.times, self.reached = target, times, 0

    def after_val_epoch(self, run):
        self.reached += run.metrics["valid.acc"] >= self.target
        if self.reached >= self.times:
            run.stop()

    # The count goes into each checkpoint, so a resumed run stops at the same epoch.
    def state_dict(self):
        return {"reached": self.reached}

    def load_state_dict(self, state):
        self.reached = state["reached"]


def train(config):
    return Trainer(config, hooks=[StopWhenGood(0.9, times=3)]).fit()


def search(config):
    best = NBestCallback()  # averages each trial's best epochs, and scores the averages
    tune.Tuner(
        trainable(config, hooks=[StopWhenGood(0.9, times=3)]),
        param_space={"train.optimizer.lr": tune.grid_search([3e-2, 1e-2, 1e-3])},  # any key of the config
        tune_config=tune.TuneConfig(
            metric="valid.loss",
            mode="min",
            scheduler=ASHAScheduler(time_attr="epoch", grace_period=4, reduction_factor=2),
        ),
        run_config=tune.RunConfig(storage_path=config.output, name="tuner", callbacks=[best], verbose=0),
    ).fit()
    return best.result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a config whose task reports acc, such as the one that `raytrain init` writes")
    # With no workers, each run trains in its own process, which suits a model this small.
    base = Config.load(parser.parse_args().config, {"cluster.workers": 0})
    print(train(base.override({"output": f"{base.output}-hook"})).summary())
    print(search(base.override({"output": f"{base.output}-search"})).summary())
