"""Whether a trial goes on after an epoch. Imports nothing, since for Ray Train workers this is an actor."""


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
