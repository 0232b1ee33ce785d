"""When checkpoints are saved."""

import time

from raytrain.loop.hook import Hook, Priority
from raytrain.loop.run import Run


class Checkpoint(Hook):
    """Asks for the saves that the config's `checkpoint` section describes. The last epoch is saved in any case."""

    priority: int = Priority.LOW
    main_only = True  # one clock decides
    _saved_at = 0.0

    def before_run(self, run: Run) -> None:
        self._saved_at = time.monotonic()

    def after_checkpoint(self, run: Run) -> None:
        self._saved_at = time.monotonic()

    def after_train_iter(self, run: Run) -> None:
        config = run.config.checkpoint
        if (config.every_steps and run.step % config.every_steps == 0) or (
            config.every_seconds and time.monotonic() - self._saved_at >= config.every_seconds
        ):
            run.save()

    def after_skipped_iter(self, run: Run) -> None:
        Checkpoint.after_train_iter(self, run)  # a subclass's may look at the batch

    def after_epoch(self, run: Run) -> None:
        if run.epoch % run.config.checkpoint.every_epochs == 0:
            run.save()
