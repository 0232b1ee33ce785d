"""Whether a trial goes on after an epoch. Imports little, since an actor and every worker load it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EpochSaved:
    """Asks for a verdict. It goes to the trial's driver the way that console lines do."""

    line: dict[str, Any]


class Verdicts:
    """A state and not a queue, so that a worker that is restarted cannot take an answer meant for an earlier epoch."""

    def __init__(self) -> None:
        self._allowed = 0
        self._leaving = False

    def allow(self, epoch: int) -> None:
        self._allowed = epoch

    def leave(self) -> None:
        self._leaving = True

    def after(self, epoch: int) -> bool | None:
        """None until it has been decided."""
        if self._leaving:
            return False
        return True if epoch <= self._allowed else None


@dataclass(frozen=True)
class RemoteVerdicts:
    """Verdicts in an actor, for workers in other processes."""

    actor: Any

    def allow(self, epoch: int) -> None:
        self.actor.allow.remote(epoch)

    def leave(self) -> None:
        self.actor.leave.remote()

    def after(self, epoch: int) -> bool | None:
        import ray

        return ray.get(self.actor.after.remote(epoch))
