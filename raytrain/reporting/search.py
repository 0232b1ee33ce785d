"""The searches for the best average, from a run's `*.search.json` files."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrain.config import Criterion
from raytrain.errors import InputError
from raytrain.reporting.charts import COLOURS, FAINT, Chart, Series
from raytrain.reporting.formatting import epoch_list, finite, verdict
from raytrain.store.folder import RunFolder
from raytrain.store.names import is_search_record

MAX_ROWS = 200
_METHODS = {
    "greedy": "greedy selection",
    "nbest": "the n best",
    "window": "window of epochs",
    "steps": "mean over steps",
}


@dataclass(frozen=True)
class Candidate:
    method: str
    members: str
    score: float | None


@dataclass(frozen=True)
class Comparison:
    """With the best single epoch. The gain is positive where the search is better."""

    key: str
    held_out: bool
    score: float | None
    best_epoch_score: float | None
    gain: float | None
    interval: list[float]  # empty if there is none
    why_no_interval: str
    beyond_noise: bool
    over: str
    count: int


@dataclass(frozen=True)
class Search:
    weights: str
    stat: str
    chosen: Candidate
    best_epoch: Candidate
    verdict: str
    tried: list[Candidate]  # best first
    after_epoch: int
    complete: bool  # else it ran out of evaluations
    comparison: Comparison | None
    chart: Chart


def read_searches(folder: RunFolder) -> tuple[list[Search], list[str]]:
    """The searches, and the names of the files that cannot be read as one."""
    searches, unreadable = [], []
    for name in folder.root.names():
        if is_search_record(name):
            try:
                searches.append(_search(name, json.loads(folder.read_bytes(name) or b"")))
            except (ValueError, KeyError, TypeError, AttributeError, InputError):
                unreadable.append(name)
    return searches, unreadable


def _search(name: str, found: Mapping[str, Any]) -> Search:
    judge, best = Criterion.parse(found["criterion"]), found["best_epoch"]
    sign = 1 if judge.mode == "min" else -1
    chosen, tried = _candidate(found), list(map(_candidate, found["tried"]))
    single = Candidate("best single epoch", f"epoch {best['epoch']}", finite(best["score"]))
    return Search(
        f"{name.removesuffix('.json')}.pth",
        judge.name,
        chosen,
        single,
        verdict(None if chosen.score is None or single.score is None else chosen.score - single.score, judge.mode),
        sorted(tried, key=lambda each: math.inf if each.score is None else sign * each.score),
        int(found["after_epoch"]),
        bool(found["complete"]),
        _comparison(found["comparison"]) if found.get("comparison") else None,
        _chart(judge.name, tried, chosen, single),
    )


def _candidate(entry: Mapping[str, Any]) -> Candidate:
    if entry.get("steps"):
        first, last = entry["steps"]
        members = f"steps {first:,} to {last:,}"
    else:
        members = f"epoch{'s' * (len(entry['epochs']) != 1)} {epoch_list(sorted(entry['epochs']))}"
    return Candidate(_METHODS.get(entry["method"], str(entry["method"])), members, finite(entry["score"]))


def _comparison(entry: Mapping[str, Any]) -> Comparison:
    ends = [end for end in map(finite, entry["interval"] or ()) if end is not None]
    return Comparison(
        str(entry["key"]),
        bool(entry["held_out"]),
        finite(entry["score"]),
        finite(entry["best_epoch_score"]),
        finite(entry["gain"]),
        ends if len(ends) == 2 else [],
        str(entry.get("why_no_interval") or ""),
        bool(entry["beyond_noise"]),
        str(entry["over"]),
        int(entry["count"]),
    )


def _chart(stat: str, tried: list[Candidate], chosen: Candidate, single: Candidate) -> Chart:
    points: dict[str, list[tuple[float, float | None]]] = {}
    for number, each in enumerate(tried, 1):
        points.setdefault(each.method, []).append((number, each.score))
    series = [Series(method, points[method], COLOURS[at % len(COLOURS)], "dots") for at, method in enumerate(points)]
    if chosen in tried:
        series.append(Series("chosen", [(tried.index(chosen) + 1, chosen.score)], COLOURS[4], "rings"))
    series.append(Series(single.method, [(1, single.score), (max(len(tried), 2), single.score)], FAINT, "dashed"))
    return Chart(f"{stat} of each try", series, x_label="evaluation")
