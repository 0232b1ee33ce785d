"""Whether a trial goes on after an epoch. Imports little, since an actor and every worker load it."""

from dataclasses import dataclass
from typing import Any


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
        return False if self._leaving else epoch <= self._allowed or None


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
