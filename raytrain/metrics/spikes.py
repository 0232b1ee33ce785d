"""Tells a loss that spikes from one that is only noisy."""

from collections import deque
from collections.abc import Iterable

WINDOW = 100
FEWEST = 10  # earlier steps; the limit is also worked out anew only after this many, as sorting is slow beside a step
LEAST_SPREAD = 0.05  # of the median, so that a very smooth loss does not spike by a wobble


class RecentLosses:
    """A loss spikes if it is `factor` spreads above the median of the steps before it.

    The spread is the distance from that median to the highest of them, leaving out one in 40, which may be spikes.
    """

    def __init__(self, losses: Iterable[float] = (), count: int = 0, median: float = 0.0, spread: float = 0.0) -> None:
        self._losses, self._count, self.median, self._spread = deque(losses, WINDOW), count, median, spread

    def spikes(self, loss: float, factor: float) -> bool:
        """Judge a finite loss, and then count it among the recent ones."""
        if self._count and self._count % FEWEST == 0:
            ordered = sorted(self._losses)
            self.median = ordered[len(ordered) // 2]
            self._spread = max(ordered[-1 - len(ordered) // 40] - self.median, LEAST_SPREAD * abs(self.median))
        self._losses.append(loss)
        self._count += 1
        return 0 < factor * self._spread < loss - self.median

    def arguments(self) -> tuple[list[float], int, float, float]:
        """Those that make an equal object."""
        return list(self._losses), self._count, self.median, self._spread
