"""Where a run that is there goes on from: its newest checkpoint, or the whole state of an earlier epoch."""

from dataclasses import dataclass, field
from typing import Any

from raytrain.config.yaml_text import parse_yaml
from raytrain.display import Event, Show
from raytrain.store.checkpoints import Checkpoint
from raytrain.store.folder import RunFolder
from raytrain.store.full_states import FullState, FullStates
from raytrain.store.going_back import finish_going_back, go_back
from raytrain.store.repair import repair


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: Checkpoint
    config: dict[str, Any]  # under which the run came this far
    damage: list[Event] = field(default_factory=list)  # what was said about checkpoints that were passed over
    earlier: FullState | None = None

    def take(self, folder: RunFolder, show: Show) -> Checkpoint:
        """Make the folder agree with this point, once nothing can refuse the run any more."""
        checkpoint = self.checkpoint
        if self.earlier:
            go_back(folder, self.earlier, show)
            checkpoint = folder.checkpoint(self.earlier.name)
        repair(folder, checkpoint, show)
        FullStates(folder).catch_up(checkpoint.epochs_ended, _full_every(self.config))
        return checkpoint


def starting_point(folder: RunFolder, from_epoch: int | None, show: Show) -> StartingPoint | None:
    """For the driver that holds the lock. None for a run without a checkpoint."""
    reached = finish_going_back(folder, show)
    if from_epoch is not None and from_epoch != reached:
        return _earlier(folder, from_epoch)
    damage: list[Event] = []
    checkpoint = folder.newest_checkpoint(damage.append)
    for line in damage:
        show(line)
    return StartingPoint(checkpoint, folder.read_config(), damage) if checkpoint else None


def _earlier(folder: RunFolder, epoch: int) -> StartingPoint:
    states = FullStates(folder)
    if newest := folder.checkpoints.peek():  # a kill may have come between its commit and its keeping
        states.keep_if_due(newest.epochs_ended, _full_every(_config_of(newest, folder)))
    state = states.verified(epoch)
    return StartingPoint(state.checkpoint, _config_of(state.checkpoint, folder), earlier=state)


def _config_of(checkpoint: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    return parse_yaml(checkpoint.config, str(checkpoint.location)) if checkpoint.config else folder.read_config()


def _full_every(config: dict[str, Any]) -> int | None:
    every = (config.get("checkpoint") or {}).get("full_every")
    return every if type(every) is int else None
