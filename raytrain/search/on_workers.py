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
from raytrain.nbest.step_means import NoWindow
from raytrain.search.bootstrap import Resampler, difference_interval
from raytrain.search.candidates import Pool, Tried, try_averages, winner
from raytrain.search.scorer import AverageScorer, Evaluation, scoring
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
    """The scores so far. They count only for the same `fingerprint` of the weights, the data and the settings."""

    def __init__(self, job: Job, worker: Worker, fingerprint: str) -> None:
        self._folder, self._main = RunFolder(job.config.output), worker.group.rank == 0
        self._fingerprint, scores = f"{fingerprint} on {worker.group.world_size} workers", {}
        with suppress(ValueError, LookupError, TypeError):
            if self._main:
                scores = json.loads(self._folder.read_bytes(names.SEARCH_JOURNAL) or b"")[self._fingerprint]
        self._scores: dict[str, float | None] = worker.group.from_main(scores)

    def recall(self, key: str, score: Callable[[], float]) -> float | None:
        """None stands for a score that is not finite."""
        if key not in self._scores:
            self._scores[key] = value if math.isfinite(value := score()) else None
            if self._main:
                self._folder.write_bytes(names.SEARCH_JOURNAL, to_json({self._fingerprint: self._scores}))
        return self._scores[key]


class _Search:
    def __init__(self, job: Job, worker: Worker, scorer: AverageScorer, journal: _Journal) -> None:
        self._job, self._scorer, self._journal = job, scorer, journal
        self._settings = job.config.checkpoint.search or SearchConfig()
        self._show = show_nothing if worker.group.rank else worker.show
        self._pairs: dict[Criterion, tuple[Criterion, Resampler, Resampler]] = {}

    def run(self, pool: Pool) -> Outcome | None:
        scorer, by, best, budget = self._scorer, pool.by, pool.best, self._settings.evaluations
        scorer.load(best)
        single, title, done = scorer.evaluate(), f"searching by {by.name}", count()
        if by.stat not in single.scores:
            return None

        def evaluate(candidate: Choice) -> float:
            if candidate == best:
                return single.scores[by.stat]
            try:
                scorer.load(candidate)
            except NoWindow:
                return math.nan
            return scorer.score(by, by.stat in single.predicted)

        def score(candidate: Choice) -> float | None:
            self._show(Progress(title, next(done), budget))
            key = repr((by.name, candidate.epochs, candidate.over_steps))
            return self._journal.recall(key, partial(evaluate, candidate))

        tried, complete = try_averages(pool, score, budget)
        self._show(Progress(title, budget, budget))
        if (chosen := winner(tried, by)) != best:
            statistics, evaluation = scorer.load(chosen), scorer.evaluate()
            # A score from before a kill may not hold, if the task's code has changed or its kernels are not exact.
            value = evaluation.scores.get(by.stat, math.nan)
            if math.isfinite(value) and not is_better(single.scores[by.stat], value, by):
                self._pair(by, evaluation, single)
                return Outcome(chosen, statistics, evaluation.scores, single.scores, tried, complete)
        return Outcome(best, {}, single.scores, single.scores, tried, complete)

    def _pair(self, by: Criterion, own: Evaluation, best: Evaluation) -> None:
        """Gather what the bootstrap needs, from the set of `report_on` or else from the one that chose."""
        _, stat = by.set_and_stat(phase.set for phase in self._job.data.valid_phases())
        on = replace(by, stat=f"{self._settings.report_on}.{stat}") if self._settings.report_on else by
        if on.stat in own.scores and on.stat in best.scores:
            self._pairs[by] = on, self._scorer.resampler(own, on), self._scorer.resampler(best, on)

    def compared(self, by: Criterion, outcome: Outcome) -> Outcome:
        """With the winner beside the best epoch. For the main worker alone."""
        if by not in self._pairs:
            return outcome
        (on, own, best), seed = self._pairs[by], derive_seed(self._job.config.seed, "bootstrap")
        score, best_score = outcome.scores[on.stat], outcome.best_scores[on.stat]
        first, second = (own, best) if by.mode == "max" else (best, own)
        found = difference_interval(first, second, self._settings.resamples, seed, self._show)
        comparison = {
            "key": on.stat,
            "held_out": on != by,
            "score": score,
            "best_epoch_score": best_score,
            "gain": score - best_score if by.mode == "max" else best_score - score,
            "interval": found if isinstance(found, list) else None,
            "beyond_noise": found[0] > 0 if isinstance(found, list) else None,
            "why_no_interval": found if isinstance(found, str) else None,
            "over": own.over,
            "count": own.count,
        }
        return replace(outcome, comparison=comparison)


def search(
    job: Job, worker: Worker, pools: Sequence[Pool], fingerprint: str, trained_on: int
) -> dict[Criterion, Outcome]:
    """For each criterion that an average can be scored on. All workers call this together; the main one gets them."""
    with scoring(job, worker, trained_on) as scorer:
        searching = _Search(job, worker, scorer, _Journal(job, worker, fingerprint))
        found = {pool.by: outcome for pool in pools if (outcome := searching.run(pool))}
        # Last, so that no worker waits in a collective while the task's score is called thousands of times.
        return {by: searching.compared(by, outcome) for by, outcome in found.items() if worker.group.rank == 0}
