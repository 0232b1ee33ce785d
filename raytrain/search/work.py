"""The search as the workers run it. Each score is written down, so after a kill it goes on where it was."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor

from raytrain.config import Criterion
from raytrain.config.train import SearchConfig
from raytrain.display import Progress, show_nothing
from raytrain.loop.job import Job, Worker
from raytrain.nbest.ranking import Choice, is_better
from raytrain.search.bootstrap import Resampler, difference_interval
from raytrain.search.judge import Judge, Verdict, judging
from raytrain.search.order import Pool, Tried, try_averages, winner
from raytrain.seeds import derive_seed
from raytrain.store import names
from raytrain.store.folder import RunFolder
from raytrain.store.records import to_json


@dataclass(frozen=True)
class Outcome:
    winner: Choice
    statistics: Mapping[str, Tensor]  # BatchNorm's, where they were measured again
    scores: dict[str, float]
    best_scores: dict[str, float]  # the best epoch's
    tried: Tried
    complete: bool
    comparison: dict[str, Any] | None = None


class _Journal:
    """The scores so far. They count only for the same `origin`: the weights, the data and the settings."""

    def __init__(self, job: Job, worker: Worker, origin: str) -> None:
        self._folder, self._main = RunFolder(job.config.output), worker.group.rank == 0
        self._origin, scores = f"{origin} on {worker.group.world_size} workers", {}
        with suppress(ValueError, LookupError, TypeError):
            if self._main:
                scores = json.loads(self._folder.read_bytes(names.SEARCH_JOURNAL) or b"")[self._origin]
        self._scores: dict[str, float | None] = worker.group.from_main(scores)

    def recall(self, key: str, score: Callable[[], float]) -> float | None:
        """None stands for a score that is not finite."""
        if key not in self._scores:
            self._scores[key] = value if math.isfinite(value := score()) else None
            if self._main:
                self._folder.write_bytes(names.SEARCH_JOURNAL, to_json({self._origin: self._scores}))
        return self._scores[key]


class _Search:
    def __init__(self, job: Job, worker: Worker, judge: Judge, journal: _Journal) -> None:
        self._job, self._judge, self._journal = job, judge, journal
        self._settings = job.config.checkpoint.search or SearchConfig()
        self._show = show_nothing if worker.group.rank else worker.show
        self._pairs: dict[Criterion, tuple[Criterion, Resampler, Resampler]] = {}

    def run(self, pool: Pool) -> Outcome | None:
        judge, by, best, budget = self._judge, pool.by, pool.best, self._settings.evaluations
        judge.load(best)
        alone, title, done = judge.verdict(), f"searching by {by.name}", count()
        if by.stat not in alone.scores:
            return None

        def evaluate(candidate: Choice) -> float:
            if candidate == best:
                return alone.scores[by.stat]
            return math.nan if judge.load(candidate) is None else judge.score(by, by.stat in alone.predicted)

        def score(candidate: Choice) -> float | None:
            self._show(Progress(title, next(done), budget))
            key = f"{by.name} of {'the steps of ' * candidate.over_steps}{list(candidate.epochs)}"
            return self._journal.recall(key, partial(evaluate, candidate))

        tried, complete = try_averages(pool, score, budget)
        self._show(Progress(title, budget, budget))
        if (chosen := winner(tried, by)) != best:
            statistics, verdict = judge.load(chosen) or {}, judge.verdict()
            # A score from before a kill may not hold, if the task's code has changed or its kernels are not exact.
            value = verdict.scores.get(by.stat, math.nan)
            if math.isfinite(value) and not is_better(alone.scores[by.stat], value, by):
                self._pair(by, verdict, alone)
                return Outcome(chosen, statistics, verdict.scores, alone.scores, tried, complete)
        return Outcome(best, {}, alone.scores, alone.scores, tried, complete)

    def _pair(self, by: Criterion, own: Verdict, best: Verdict) -> None:
        """Gather what the bootstrap needs, from the set of `report_on` or else from the one that chose."""
        _, stat = by.set_and_stat(phase.set for phase in self._job.data.valid_phases())
        on = replace(by, stat=f"{self._settings.report_on}.{stat}") if self._settings.report_on else by
        if on.stat in own.scores and on.stat in best.scores:
            self._pairs[by] = on, self._judge.resampler(own, on), self._judge.resampler(best, on)

    def compared(self, by: Criterion, outcome: Outcome) -> Outcome:
        """With the winner beside the best epoch. For the main worker alone."""
        if by not in self._pairs:
            return outcome
        (on, own, best), sign = self._pairs[by], 1 if by.mode == "max" else -1
        pair, seed = (own, best)[::sign], derive_seed(self._job.config.seed, "bootstrap")
        found = difference_interval(pair[0], pair[1], self._settings.resamples, seed, self._show)
        comparison = {
            "key": on.stat,
            "held_out": on != by,
            "score": outcome.scores[on.stat],
            "best_epoch_score": outcome.best_scores[on.stat],
            "gain": sign * (outcome.scores[on.stat] - outcome.best_scores[on.stat]) + 0.0,
            "interval": found if isinstance(found, list) else None,
            "beyond_noise": found[0] > 0 if isinstance(found, list) else None,
            "why_no_interval": found if isinstance(found, str) else None,
            "over": own.over,
            "count": own.count,
        }
        return replace(outcome, comparison=comparison)


def search(job: Job, worker: Worker, pools: Sequence[Pool], origin: str, trained_on: int) -> dict[Criterion, Outcome]:
    """For each criterion that an average can be scored on. All workers call this together; the main one gets them."""
    with judging(job, worker, trained_on) as judge:
        searching = _Search(job, worker, judge, _Journal(job, worker, origin))
        found = {pool.by: outcome for pool in pools if (outcome := searching.run(pool))}
        # Last, so that no worker waits in a collective while the task's score is called thousands of times.
        return {by: searching.compared(by, outcome) for by, outcome in found.items() if worker.group.rank == 0}
