"""`raytrain average`: the mean of weight files, or of a run's best epochs."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raytrain.config import Config, Criterion
from raytrain.config.train import CheckpointConfig
from raytrain.config.values import Overrides, parse_overrides
from raytrain.display import Line, Show, show_nothing
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.nbest.averages import MissingEpochs, Refresh, State, average_epochs, average_of
from raytrain.nbest.ranking import Choice, History, choose, is_reported, no_such_score
from raytrain.nbest.retention import kept_files
from raytrain.nbest.settings import stored_settings
from raytrain.store import names
from raytrain.store.folder import WHICH_FOLDER, RunFolder

if TYPE_CHECKING:
    from raytrain.task import Task

Where = str | os.PathLike[str]
_FROM_THE_FILE = "it chooses the epochs and names its file. `raytrain average FILE --out` copies that, or a part of it"


def average(
    files_or_run: Where | Iterable[Where],
    out: Where | None = None,
    *,
    by: str | Iterable[str] | None = None,
    n: int | str | Iterable[int] | None = None,
    prefix: str | None = None,
    search: bool = False,
    window: str | None = None,
    overrides: Overrides = (),
    task: "type[Task] | str | None" = None,
    show: Show = show_nothing,
) -> list[str]:
    """Average weight files into `out`, or a run's `n` best epochs `by` each criterion. Returns the paths written.

    Of files, the first counts as the best. For a run, `by` and `n` default to its config's; it may still be training.
    With `prefix`, only that module's weights are written, under the names that it loads.

    `search` scores many averages on the run's workers, and writes the best. `window="5-12"` is the mean over every step
    of those epochs. `overrides` and `task` are as for `evaluate`, where the task runs: in a search, or for
    `checkpoint.refresh_batchnorm`.

    >>> average(["1epoch.pth", "2epoch.pth"], out="mean.pth")
    >>> average("exp/digits", by="valid.acc:max", n=[3, 5])
    >>> average("exp/digits", search=True)
    ['/home/me/exp/digits/valid.loss.search.pth']
    """
    given = [files_or_run] if isinstance(files_or_run, str | os.PathLike) else list(files_or_run)
    inputs, target = [Location.of(each) for each in given], None if out is None else Location.of(out)
    if not inputs:
        raise InputError("nothing to average: name a run folder, or weight files")
    try:
        is_folder = inputs[0].is_dir()
    except OSError as error:
        raise InputError(f"cannot open {inputs[0]}: {error}") from None
    if len(inputs) == 1 and is_folder:
        folder, criteria, ns = RunFolder(inputs[0]), _criteria(by), _counts(n)
        history = _history(folder, criteria)
        if search:
            _refuse("--search", {"--n": n, "--window": window, "--out": out, "--prefix": prefix}, _FROM_THE_FILE)
            from raytrain.driver.search_stored import search_stored

            return search_stored(folder, criteria, partial(_search_file, folder, history), overrides, task, show)
        refresh = partial(_refreshed, folder, history, overrides, task, show)
        if window is not None:
            _refuse("--window", {"--by": by, "--n": n}, "leave it out")
            return _average_window(folder, history, window, target, prefix, refresh, show)
        return _average_run(folder, history, criteria, ns, target, prefix, refresh, show)
    for location in inputs:
        if not location.exists():
            raise InputError(f"{location} not found; name a run folder, or weight files")
    if by or n:
        raise InputError("--by and --n choose among a run's epochs; give a run folder, or leave them out")
    flags = {"--search": search, "--window": window, "-o": overrides, "--task": task}
    _refuse("an average of files", flags, "give a run folder, or leave it out")
    if target is None:
        raise InputError("say where to write the average of these files, with --out FILE")
    _check_out(target, inputs)

    from raytrain.nbest.mean import means
    from raytrain.nbest.parts import comparable, under_prefix
    from raytrain.store.weights import load_weights, read_weights, save_weights

    if prefix:
        states = {str(file): under_prefix(load_weights(file), prefix, file) for file in dict.fromkeys(inputs)}
    else:
        read = {file: read_weights(file) for file in dict.fromkeys(inputs)}
        states = {str(file): state for file, state in comparable(read).items()}
    save_weights(target, means(states, [tuple(map(str, inputs))], target.parent, show)[0])
    return [str(target)]


def _refuse(what: str, flags: dict[str, Any], cure: str) -> None:
    if given := [flag for flag, value in flags.items() if value]:
        raise InputError(f"{what} takes no {given[0]}; {cure}")


def _history(folder: RunFolder, by: list[Criterion]) -> History:
    """Of a run that has epochs, and the scores that `by` names."""
    history = folder.read_history()
    if not history:
        if "trials" in (folder.read_result() or {}):
            raise InputError(f"{folder.root} is a sweep; name the folder of one of its trials")
        if not folder.is_run():
            raise InputError(f"{folder.root} is not a run: it has no {names.HISTORY}; {WHICH_FOLDER}")
        raise InputError(f"{folder.root} has not finished an epoch yet")
    if len({criterion.name for criterion in by}) < len(by):
        raise InputError("--by has the same score with both min and max; keep one")
    _check_reported(folder, history, by)
    return history


def _search_file(folder: RunFolder, history: History, by: Criterion) -> str:
    """Never the name of a model that result.json describes."""
    by = _named(by, stored_settings(folder, history)[0])
    return names.search_file(by, history[-1]["epoch"] if names.search_file(by) in _described(folder) else None)


def _described(folder: RunFolder) -> dict[Any, Any]:
    """The epochs of each file whose scores result.json gives."""
    return {
        each.get("path"): each.get("epochs") for each in ((folder.read_result() or {}).get("averages") or {}).values()
    }


def _refreshed(
    folder: RunFolder,
    history: History,
    overrides: Overrides,
    task: "type[Task] | str | None",
    show: Show,
    choices: Sequence[Choice],
    states: Sequence[State],
) -> Sequence[State]:
    """Only this needs the task and the data."""
    keys = parse_overrides(Config, overrides)
    if chosen := [key for key in keys if key.startswith(("checkpoint.best", "checkpoint.nbest"))]:
        raise InputError(f"-o {chosen[0]}: choose the epochs with --by and --n")
    if not ("checkpoint.refresh_batchnorm" in keys or stored_settings(folder, history)[1].refresh_batchnorm):
        _refuse("an average that runs no task", {"-o": keys, "--task": task}, "add --search, or leave it out")
        return states
    from raytrain.driver.search_stored import refresh_stored

    return refresh_stored(folder, choices, states, keys, task, show)


def _average_window(
    folder: RunFolder,
    history: History,
    window: str,
    out: Location | None,
    prefix: str | None,
    refresh: Refresh,
    show: Show,
) -> list[str]:
    match, reached = re.fullmatch(r"\s*([0-9]{1,9})\s*-\s*([0-9]{1,9})\s*", str(window)), history[-1]["epoch"]
    first, last = (int(match[1]), int(match[2])) if match else (0, 0)
    if not 0 < first <= last <= reached:
        raise InputError(
            f"--window takes a first and a last epoch, such as 1-{reached} for the whole run, not '{window}'"
        )
    name = names.window_file(first, last)
    target = out or folder.root / (names.part_file(name, prefix) if prefix else name)
    _check_out(target, _weights_files(folder))
    choice = Choice(stored_settings(folder, history)[0][0], tuple(range(first, last + 1)), over_steps=True)
    return _write(folder, [target], refresh([choice], [average_of(folder, choice, show)]), prefix)


def _average_run(
    folder: RunFolder,
    history: History,
    by: list[Criterion],
    ns: list[int],
    out: Location | None,
    prefix: str | None,
    refresh: Refresh,
    show: Show,
) -> list[str]:
    own, config = stored_settings(folder, history)
    criteria, ns = by or own, ns or config.nbest
    while True:
        choices = _choices(folder, history, criteria, ns, show)
        if out is not None:
            if len(choices) > 1:
                raise InputError(f"--out names one file, but there are {len(choices)} averages; give one --by and --n")
            _check_out(out, _weights_files(folder))
        try:
            states = average_epochs(folder, choices, show)
            break
        except MissingEpochs as error:
            before, history = history, folder.read_history()
            if history == before:  # otherwise the run went on and pruned while we looked, so choose again
                raise _explain(error, folder, kept_files(history, own, config), own, config) from None
    refreshed = refresh(choices, states)
    if out is None and not prefix:
        last, measured = history[-1]["epoch"], refreshed is not states
        return _publish(folder, dict(zip(choices, refreshed, strict=True)), own, last, measured, show)
    return _write(
        folder, [out or folder.root / _part_file(each, own, prefix or "") for each in choices], refreshed, prefix
    )


def _weights_files(folder: RunFolder) -> list[Location]:
    return [folder.root / name for name in folder.root.names() if names.is_weights_file(name)]


def _write(folder: RunFolder, targets: list[Location], states: Sequence[State], prefix: str | None) -> list[str]:
    from raytrain.nbest.parts import under_prefix
    from raytrain.store.weights import save_weights, with_frozen

    for target, state in zip(targets, states, strict=True):
        if prefix:
            state = under_prefix(with_frozen(state, "the average", [folder.root]), prefix, folder.root)
        save_weights(target, state)
    return list(map(str, targets))


def _part_file(choice: Choice, own: list[Criterion], prefix: str) -> str:
    return names.part_file(names.average_file(_named(choice.criterion, own), len(choice.epochs)), prefix)


def _named(criterion: Criterion, own: list[Criterion]) -> Criterion:
    """As a file's name has it: with its mode, if the run ranks the same score the other way."""
    is_reversed = criterion not in own and any(other.name == criterion.name for other in own)
    return replace(criterion, stat=f"{criterion.stat}.{criterion.mode}") if is_reversed else criterion


def _check_reported(folder: RunFolder, history: History, criteria: list[Criterion]) -> None:
    for criterion in criteria:
        if not is_reported(history, criterion):
            raise InputError(f"{folder.root} has no score '{criterion.name}'; {no_such_score(history)}")


def _choices(folder: RunFolder, history: History, criteria: list[Criterion], ns: list[int], show: Show) -> list[Choice]:
    _check_reported(folder, history, criteria)
    choices = [choice for criterion in criteria for choice in choose(history, criterion, ns, show)]
    if not choices:
        raise InputError(f"{folder.root} has no saved epoch with a finite score; try another criterion with --by")
    return choices


def _publish(
    folder: RunFolder, states: dict[Choice, Any], own: list[Criterion], last: int, measured: bool, show: Show
) -> list[str]:
    """Write the averages, but never another model under a name whose epochs and scores result.json gives.

    Statistics that were `measured` depend on the workers and on `-o`, so they make another model too.
    """
    result, recorded = folder.read_result() or {}, _described(folder)
    largest = {}
    written = []
    for choice, state in states.items():
        criterion, count = _named(choice.criterion, own), len(choice.epochs)
        name = names.average_file(criterion, count)
        if name in recorded and (measured or recorded[name] != list(choice.epochs)):
            name = names.average_file(criterion, count, till=last)
        folder.save_weights(name, state)
        show(Line(f"{name}: epochs {', '.join(map(str, choice.epochs))} by {choice.criterion}"))
        largest[criterion] = name
        written.append(str(folder.root / name))
    for criterion, name in largest.items():
        link = names.average_file(criterion)
        spoken_for = criterion in own and (bool(recorded) or result.get("status") == "trained")
        if not spoken_for:
            folder.link(name, link)
        elif not (folder.root / link).exists():
            scored = [path for path in recorded if str(path).startswith(link.removesuffix(".pth") + "_")]
            scored.sort(key=lambda path: len(recorded[path]))
            if scored and (folder.root / scored[-1]).exists():
                folder.link(scored[-1], link)
        elif name not in recorded:
            show(Line(f"{link} stays the run's own average, which {names.RESULT} describes"))
    return written


def _explain(
    error: MissingEpochs, folder: RunFolder, kept: set[str], own: list[Criterion], config: CheckpointConfig
) -> InputError:
    pruned = ", ".join(name for name in error.files if name not in kept)
    deleted = ", ".join(name for name in error.files if name in kept)
    if not pruned:
        return InputError(str(error))
    return InputError(
        f"{folder.root}: this average needs {pruned}, which the run pruned"
        + (f", and {deleted}, which someone deleted" if deleted else "")
        + f". It keeps the {max(config.nbest)} best by {' and by '.join(map(str, own))}, and the latest. Choose among "
        "those with --by and --n, or train with checkpoint.keep: all"
    )


def _check_out(out: Location, inputs: Sequence[Location]) -> None:
    if out.is_dir():
        raise InputError(f"--out {out} is a folder; name a file, such as {out / 'mean.pth'}")
    for location in inputs:
        both_here = out.is_local and location.is_local and out.exists() and location.exists()
        if (out.scheme, out.path) == (location.scheme, location.path) or (
            both_here and os.path.samefile(out.path, location.path)
        ):
            raise InputError(f"--out {out} would overwrite the input {location}; choose another name")
    own = names.is_weights_file(out.name) or out.name in (
        names.FROZEN,
        names.CONFIG,
        names.HISTORY,
        names.RESULT,
        names.EVENTS,
    )
    if own and RunFolder(out.parent).is_run():
        raise InputError(f"--out {out} is a name that the run in that folder uses; choose another, such as mean.pth")


def _criteria(by: str | Iterable[str] | None) -> list[Criterion]:
    return list(dict.fromkeys(Criterion.parse(str(text)) for text in ([by] if isinstance(by, str) else by or [])))


def _counts(n: int | str | Iterable[int] | None) -> list[int]:
    parts = [] if n is None else n.split(",") if isinstance(n, str) else n if isinstance(n, Iterable) else [n]
    texts = [str(part).strip() for part in parts]
    if not all(text.isdecimal() and int(text) > 0 for text in texts):
        raise InputError(f"--n takes whole numbers above 0, such as 3,5, not '{','.join(texts)}'")
    return [int(text) for text in texts]
