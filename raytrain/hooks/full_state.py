"""`checkpoint.full_every`: keeps the whole state of some epochs, for `--from-epoch`."""

from raytrain.loop.hook import Hook, Priority
from raytrain.loop.run import Run
from raytrain.store.full_states import FullStates


class KeepFullStates(Hook):
    """Saves every `every`th epoch. Its checkpoint is kept in the background, after its commit and retention."""

    priority: int = Priority.HIGH
    main_only = True

    def __init__(self, every: int) -> None:
        self.every = every

    def before_run(self, run: Run) -> None:
        run.writer.submit(FullStates(run.folder).catch_up, len(run.history), self.every)

    def after_epoch(self, run: Run) -> None:
        if run.epoch % self.every == 0:
            run.save()

    def after_checkpoint(self, run: Run) -> None:
        if run.phase is None:
            run.writer.submit(FullStates(run.folder).keep_if_due, run.epoch, self.every)
