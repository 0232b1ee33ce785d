"""The page of one run, made from the files in its folder. It imports nothing of the user's task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from raytrain.config import Criterion
from raytrain.config.yaml_text import dump_yaml
from raytrain.nbest.ranking import History, judged_by, rank
from raytrain.nbest.settings import stored_settings
from raytrain.reporting.charts import COLOURS, Chart, Series
from raytrain.reporting.curves import MAX_CHARTS, Averaged, curves, score_names, split_set
from raytrain.reporting.formatting import finite, render, verdict
from raytrain.reporting.odd_steps import MAX_SHOWN, odd_steps
from raytrain.reporting.samples import players, read_samples
from raytrain.reporting.search import MAX_ROWS, read_searches
from raytrain.reporting.timeline import epoch_events, starts_and_stops, time_spent
from raytrain.store.folder import RunFolder

MAX_CELLS = 30_000  # of the table of epochs; a browser is slow to lay out more


@dataclass(frozen=True)
class AverageRow:
    """A row of the table of averages: an average, or the best single epoch that it is compared with."""

    name: str
    epochs: list[int]
    scores: Mapping[str, Any]
    stat: str = ""
    """The score in which an average is compared with the best single epoch."""
    change: float | None = None
    verdict: str = ""
    steps: list[int] | None = None
    """The first and the last, of a mean over steps."""


def run_page(folder: RunFolder, result: Mapping[str, Any]) -> str:
    config, history, events = folder.read_config(), folder.read_history(), folder.read_events()
    averages = result.get("averages") or {}
    sets, samples = _set_names(config), read_samples(folder)
    charts = curves(history, _largest_averages(averages) or _best_so_far(folder, history), sets)
    rates = [(epoch, finite(event.get("lr"))) for epoch, event in epoch_events(events).items()]
    if any(rate is not None for _, rate in rates):
        charts.append(Chart("learning rate", [Series("at the epoch's end", rates, COLOURS[2])]))
    models, names = _average_rows(averages), score_names(history)
    set_rows = _set_rows(sets, models, history)
    starts = [event for event in events if event.get("kind") == "start"]
    saved_step = result.get("steps") or 0  # may lie inside an epoch that the history does not have yet
    searches, unreadable_searches = read_searches(folder)
    return render(
        "run",
        name=folder.root.name,
        task=str(config.get("task", "")).rpartition("/")[2],
        status=result.get("status", "unknown"),
        error=result.get("error"),
        saved_step=saved_step,
        steps=max(saved_step, history[-1].get("step", 0) if history else 0),
        weights=result.get("weights"),
        history=history,
        score_names=names,
        table_every=max(1, math.ceil(len(history) * len(names) / MAX_CELLS)),
        uncharted=max(0, len({split_set(stat, sets)[1] for _, stat in names}) - MAX_CHARTS),
        charts=charts,
        models=models,
        model_stats=list(
            dict.fromkeys(stat for model in models for stat in model.scores if not split_set(stat, sets)[0])
        ),
        searches=searches,
        unreadable_searches=unreadable_searches,
        max_tried=MAX_ROWS,
        odd_steps=odd_steps(events),
        max_odd_steps=MAX_SHOWN,
        once="--from-epoch" if any(event.get("kind") == "went_back" for event in events) else "--overwrite",
        set_rows=set_rows,
        set_stats=list(dict.fromkeys(stat for _, _, scores in set_rows for stat in scores)),
        samples=samples,
        players=players(folder, samples) if samples else {},
        spent=time_spent(events),
        colours=COLOURS,
        data=result.get("data") or {},
        timeline=starts_and_stops(events),
        restarts=max(0, len(starts) - 1),
        workers=starts[-1].get("workers") if starts else None,
        config=dump_yaml(config),
    )


def _set_names(config: Mapping[str, Any]) -> list[str]:
    sources = (config.get("data") or {}).get("valid")
    entries = [each for each in sources if isinstance(each, Mapping)] if isinstance(sources, list) else []
    return list(dict.fromkeys(str(each["name"]) for each in entries if each.get("name")))


def _set_rows(sets: list[str], models: list[AverageRow], history: History) -> list[tuple[str, str, dict[str, Any]]]:
    """For each named set, the scores of each average and best epoch; before there are any, of the latest epoch."""
    # An epoch that did not predict lacks some scores.
    full = [line for line in history if line.get("valid") and line.get("predicted", True)]
    latest = (full or [line for line in history if line.get("valid")])[-1:]
    scored = {f"{model.name}.pth": model.scores for model in models if model.scores}
    rows = []
    for name, (weights, scores) in product(
        sets, (scored or {f"epoch {e['epoch']}": e["valid"] for e in latest}).items()
    ):
        split = ((*split_set(key, sets), value) for key, value in scores.items())
        rows.append((name, weights, {stat: value for owner, stat, value in split if owner == name}))
    return rows


def _largest_averages(averages: Mapping[str, Any]) -> list[Averaged]:
    of_n_best = [entry for name, entry in averages.items() if not name.endswith(".search")]
    largest = {entry["criterion"]: entry for entry in sorted(of_n_best, key=lambda each: len(each["epochs"]))}
    return [Averaged(Criterion.parse(text), entry["epochs"], entry["scores"]) for text, entry in largest.items()]


def _best_so_far(folder: RunFolder, history: History) -> list[Averaged]:
    criteria, settings = stored_settings(folder, history)
    return [Averaged(criterion, rank(history, criterion)[: max(settings.nbest)], None) for criterion in criteria]


def _average_rows(averages: Mapping[str, Any]) -> list[AverageRow]:
    """Each criterion's best epoch, followed by its averages."""
    models = {}
    for name, entry in averages.items():
        best, judge = f"{name.rpartition('.')[0]}.best", judged_by(Criterion.parse(entry["criterion"]))
        models[best] = AverageRow(best, [entry["best_epoch"]], entry["best_scores"])
        own, single = (finite(entry[key].get(judge.stat)) for key in ("scores", "best_scores"))
        change = None if own is None or single is None else own - single
        models[name] = AverageRow(
            name, entry["epochs"], entry["scores"], judge.stat, change, verdict(change, judge.mode), entry.get("steps")
        )
    return list(models.values())
