"""Whether one model's gain over another is beyond noise: both are scored on the same resamples of a set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raytrain.display import Progress, Show, show_nothing

FEWEST = 10  # with fewer records or batches, a bootstrap's interval is far too narrow


@dataclass(frozen=True)
class Resampler:
    """One model's score as a function of which records or batches are drawn, out of `count`."""

    over: Literal["records", "batches"]
    count: int
    score: Callable[[np.ndarray], float]

    @classmethod
    def of_means(cls, over: Literal["records", "batches"], terms: np.ndarray) -> "Resampler":
        """For a weighted mean. `terms` has a row for each unit: its value times its weight, and its weight."""
        return cls(over, len(terms), lambda drawn: float(np.divide(*terms[drawn].sum(0))))


def difference_interval(
    first: Resampler, second: Resampler, resamples: int, seed: int, show: Show = show_nothing
) -> list[float] | str:
    """The 95% interval of the first score less the second, or the reason why there is none."""
    if first.count < FEWEST:
        return f"a bootstrap needs {FEWEST} {first.over}, and there are {first.count}"
    rng, differences = np.random.default_rng(seed), []
    for done in range(resamples):
        if done % 50 == 0:
            show(Progress("resampling", done, resamples))
        drawn = np.sort(rng.integers(first.count, size=first.count))
        try:
            with np.errstate(all="ignore"):
                differences.append(first.score(drawn) - second.score(drawn))
        except Exception as error:  # a task's score may need each record once, and the search must not be lost for it
            return f"the task's score fails on resampled {first.over}, with {type(error).__name__}: {error}"
    show(Progress("resampling", resamples, resamples))
    if not np.isfinite(differences).all():
        return f"the score is not finite for some draws of the {first.over}"
    return np.quantile(differences, [0.025, 0.975]).tolist()
