"""Which averages a search tries, in which order, and which of them wins. Pure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from raytrain.config import Criterion
from raytrain.nbest.ranking import Choice, is_better


@dataclass(frozen=True)
class Pool:
    """What a run has to choose from."""

    by: Criterion
    saved: Sequence[int]  # every epoch that was saved, in order, pruned ones too
    ranked: Sequence[int]  # those that are kept and have a score, best first
    unranked: Sequence[int] = ()  # those that are kept and were not validated
    step_means: Sequence[int] = ()  # those that have a running mean over steps, in order

    @property
    def best(self) -> Choice:
        return Choice(self.by, (self.ranked[0],), method="greedy")


Tried = dict[Choice, float | None]


def try_averages(pool: Pool, score: Callable[[Choice], float | None], budget: int) -> tuple[Tried, bool]:
    """The scores of at most `budget` candidates, the best epoch first, and whether no candidate was left untried.

    Greedy selection may take half of the budget. The other methods take turns, so a long run starves none of them.
    """
    soup, by = pool.best, pool.by
    tried: Tried = {soup: score(soup)}
    offered = pool.ranked[1 : 1 + budget // 2]
    for epoch in offered:
        more = Choice(by, (*soup.epochs, epoch), method="greedy")
        value = tried[more] = score(more)
        if value is not None and not is_better(tried[soup], value, by):
            soup = more
    for candidate in chain.from_iterable(zip_longest(_n_best(pool), _windows(pool), _step_windows(pool))):
        if candidate and candidate not in tried:
            if len(tried) == budget:
                return tried, False
            tried[candidate] = score(candidate)
    return tried, len(offered) == len(pool.ranked) - 1


def winner(tried: Mapping[Choice, float | None], by: Criterion) -> Choice:
    """An error rate on a small set often ties. Then the average of more epochs wins, and then the first one tried."""
    sign = 1 if by.mode == "min" else -1
    scored = {each: (sign * value, -len(each.epochs)) for each, value in tried.items() if value is not None}
    return min(scored, key=scored.__getitem__, default=next(iter(tried)))


def _n_best(pool: Pool) -> Iterator[Choice]:
    return (Choice(pool.by, tuple(pool.ranked[:n])) for n in range(2, len(pool.ranked) + 1))


def _windows(pool: Pool) -> Iterator[Choice]:
    """Those that end at the best epoch, shortest first; then those that end at the next best."""
    places = {epoch: place for place, epoch in enumerate([*pool.ranked, *pool.unranked])}
    before = dict(zip(pool.saved[1:], pool.saved, strict=False))
    for last in places:
        epochs = [last]
        while (earlier := before.get(epochs[-1], 0)) in places:
            epochs.append(earlier)
            yield Choice(pool.by, tuple(sorted(epochs, key=places.__getitem__)), method="window")


def _step_windows(pool: Pool) -> Iterator[Choice]:
    """In the order of `_windows`."""
    for last in filter(set(pool.step_means).__contains__, [*pool.ranked, *pool.unranked]):
        for before in reversed([0, *pool.step_means]):
            if before < last:
                yield Choice(pool.by, tuple(range(before + 1, last + 1)), over_steps=True, method="steps")
