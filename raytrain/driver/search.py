"""The driver's side of the search for the best average, and of `checkpoint.refresh_batchnorm`."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from raytrain.cluster.session import Cluster
from raytrain.config import Config, Criterion
from raytrain.display import Line, Show
from raytrain.driver.resume import settings
from raytrain.errors import InputError, suggest
from raytrain.loop.job import Job
from raytrain.nbest.averages import State, average_of
from raytrain.nbest.ranking import Choice, History, is_reported, rank
from raytrain.search.candidates import Pool
from raytrain.search.on_workers import Outcome, search
from raytrain.search.scorer import refreshed_statistics
from raytrain.store import atomic, names
from raytrain.store.folder import RunFolder
from raytrain.store.notes import with_values
from raytrain.store.records import to_json


def search_criteria(config: Config, criteria: Sequence[Criterion]) -> list[Criterion]:
    """Those of `criteria` that a search can go by. Refuses settings under which it could not run."""
    own, sets = [each for each in criteria if not each.phase.training], [source.name for source in config.data.valid]
    if not sets:
        raise InputError("the search scores averages on the validation set, and data.valid names none")
    if not own:
        raise InputError("an average has no score from training; the search needs a criterion such as valid.loss:min")
    if held_out := config.checkpoint.search and config.checkpoint.search.report_on:
        if held_out not in sets:
            known = suggest(held_out, list(filter(None, sets))) if any(sets) else "give each source a name"
            raise InputError(f"checkpoint.search.report_on: data.valid has no set '{held_out}'; {known}")
        for criterion in own:
            name, stat = criterion.set_and_stat(sets)
            if name in (None, held_out):
                other = next((each for each in sets if each != held_out), "dev")
                raise InputError(
                    f"checkpoint.search.report_on: {criterion.name} is measured on '{held_out}', which must choose "
                    f"nothing; go by another set, as {criterion.phase.key}.{other}.{stat}:{criterion.mode} does"
                )
    return own


def search_run(
    job: Job, cluster: Cluster, history: History, files: Mapping[Criterion, str], trained_on: int, show: Show
) -> dict[str, dict[str, Any]]:
    """Search by each criterion, and write its file and that file's record. Returns entries for result.json."""
    folder = RunFolder(job.config.output)
    pools = [pool for by in files if (pool := _pool(folder, history, by, show))]
    work = partial(search, pools=pools, fingerprint=_fingerprint(job, folder), trained_on=trained_on)
    outcomes = (cluster.run(work, job) if pools else None) or {}
    entries = {}
    for by in (pool.by for pool in pools):
        if (outcome := outcomes.get(by)) is None:
            show(Line(f"no search by {by.name}: a hook adds that score, and hooks do not run for averages", True))
            continue
        name, record = files[by], _record(by, outcome, history)
        folder.save_weights(name, with_values(average_of(folder, outcome.winner, show), outcome.statistics))
        folder.write_bytes(names.search_record(name), to_json(record, indent=2))
        show(Line(f"{name}: {_describe(by, record)}"))
        entries[name.removesuffix(".pth")] = {
            "path": name,
            "criterion": str(by),
            "epochs": record["epochs"],
            "scores": outcome.scores,
            "best_epoch": record["best_epoch"]["epoch"],
            "best_scores": outcome.best_scores,
            "steps": record["steps"],
        }
    atomic.remove(folder.root / names.SEARCH_JOURNAL)
    return entries


def refresh_batchnorm(
    job: Job, cluster: Cluster, trained_on: int, show: Show, choices: Sequence[Choice], states: Sequence[State]
) -> Sequence[State]:
    """The averages `states`, with BatchNorm's statistics measured for them; `states` itself if none were."""
    if not job.config.checkpoint.refresh_batchnorm or not any(choice.is_average for choice in choices):
        return states
    found = cluster.run(partial(refreshed_statistics, choices=choices, trained_on=trained_on), job) or []
    if not any(found):
        show(Line("checkpoint.refresh_batchnorm: the model has no BatchNorm that learns statistics", warning=True))
        return states
    return [with_values(state, statistics) for state, statistics in zip(states, found, strict=True)]


def _pool(folder: RunFolder, history: History, by: Criterion, show: Show) -> Pool | None:
    files = folder.root.names()
    kept, ranked = set(names.epochs_with(by.variant, files)), rank(history, by)
    saved = [line for line in history if line.get("saved", True)]
    if not (usable := [epoch for epoch in ranked if epoch in kept]):
        show(Line(f"no search by {by.name}: no kept epoch has a finite score", warning=True))
        return None
    if usable[0] != ranked[0]:
        show(Line(f"the best epoch by {by.name}, {ranked[0]}, was not kept; searching the others", warning=True))
    unranked = [line["epoch"] for line in reversed(saved) if line["epoch"] in kept and not is_reported([line], by)]
    epochs = [line["epoch"] for line in saved]
    step_means = [] if by.variant else sorted({*names.epochs_with(names.STEP_MEAN, files)} & {*epochs})
    return Pool(by, epochs, usable, unranked, step_means)


def _fingerprint(job: Job, folder: RunFolder) -> str:
    """All that a candidate's score depends on, but for the task's code. A larger budget changes no score."""
    files = {name: (folder.root / name).info() for name in sorted(folder.root.names()) if names.epoch_of(name)}
    stamps = {name: (info.size, info.mtime_ns) for name, info in files.items()}
    keys = settings(job.config), job.config.checkpoint.refresh_batchnorm
    return hashlib.sha256(repr((stamps, keys, job.data.fingerprints())).encode()).hexdigest()


def _record(by: Criterion, outcome: Outcome, history: History) -> dict[str, Any]:
    """The content of a `.search.json` file."""
    steps = {0: 0} | {line["epoch"]: line["step"] for line in history}

    def entry(candidate: Choice, score: float | None) -> dict[str, Any]:
        epochs = list(candidate.epochs)
        window = [steps[epochs[0] - 1] + 1, steps[epochs[-1]]] if candidate.over_steps else None
        return {"method": candidate.method, "epochs": epochs, "steps": window, "score": score}

    return {
        "criterion": str(by),
        "after_epoch": history[-1]["epoch"],
        **entry(outcome.winner, outcome.scores[by.stat]),
        "best_epoch": {"epoch": next(iter(outcome.tried)).epochs[0], "score": outcome.best_scores[by.stat]},
        "comparison": outcome.comparison,
        "complete": outcome.complete,
        "tried": [entry(*each) for each in outcome.tried.items()],
    }


def _describe(by: Criterion, record: Mapping[str, Any]) -> str:
    epochs, best, comparison = record["epochs"], record["best_epoch"], record["comparison"]
    tried = f"{len(record['tried'])} tried{'' if record['complete'] else ', which is the budget'}"
    if not record["steps"] and len(epochs) == 1:
        return f"epoch {best['epoch']} alone, with {by.stat} {best['score']:.5g}; no average is as good ({tried})"
    what = "steps {} to {}".format(*record["steps"]) if record["steps"] else f"epochs {', '.join(map(str, epochs))}"
    text = f"{what}, with {by.stat} {record['score']:.5g} against epoch {best['epoch']}'s {best['score']:.5g} ({tried})"
    if not comparison:
        return text
    gain = f"{text}. The gain in {comparison['key']} is {comparison['gain']:.3g}"
    if comparison["interval"] is None:
        return f"{gain}, which may be noise: {comparison['why_no_interval']}"
    low, high = comparison["interval"]
    verdict = "beyond noise" if low > 0 else "a loss beyond noise" if high < 0 else "within noise"
    caveat = "" if comparison["held_out"] else ", but these also chose the average"
    return (
        f"{gain}: {verdict} (95%: {low:.3g} to {high:.3g}, over {comparison['count']:,} {comparison['over']}{caveat})"
    )
