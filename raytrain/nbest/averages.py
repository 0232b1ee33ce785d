"""A run's n-best averages, from its epoch files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.criterion import Criterion
from raytrain.display import Line, Show, show_nothing
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.nbest.ranking import Choice, History, choose, is_due, is_reported, no_such_score
from raytrain.store.folder import RunFolder
from raytrain.store.names import average_file, epoch_file
from raytrain.store.notes import with_attributes
from raytrain.store.repair import weights_in_checkpoints

State = Mapping[str, Any]
Refresh = Callable[[Sequence[Choice], Sequence[State]], Sequence[State]]  # gives the averages other statistics


@dataclass(frozen=True)
class Average:
    path: str
    criterion: Criterion
    epochs: list[int]  # best first


class MissingEpochs(InputError):
    """Epoch files that an average needs are gone."""

    def __init__(self, message: str, files: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.files = files


def average_run(
    folder: RunFolder,
    criteria: Sequence[Criterion],
    ns: Iterable[int],
    *,
    history: History | None = None,
    till: int | None = None,
    show: Show = show_nothing,
    refresh: Refresh = lambda choices, states: states,
) -> dict[str, Average]:
    """Write each criterion's averages, by names such as `valid.loss.ave_3best`, and link the largest as `.ave.pth`.

    With `till`, only epochs up to that one take part, and the files' names say so. A criterion whose score was NaN
    throughout gets a warning and no average, so the result may be empty.
    """
    history = folder.read_history() if history is None else history
    history, ns = [line for line in history if till is None or line["epoch"] <= till], list(ns)
    if till is None and all(is_due(history, each) and not is_reported(history, each) for each in criteria):
        raise InputError(
            f"checkpoint.best: no epoch has a score {' or '.join(repr(each.name) for each in criteria)}; "
            f"{no_such_score(history)}. Every epoch was kept: rank them with `raytrain average --by`"
        )
    choices = [choice for criterion in criteria for choice in choose(history, criterion, ns, show)]
    averages, largest = {}, {}
    for choice, state in zip(choices, refresh(choices, average_epochs(folder, choices, show)), strict=True):
        name = largest[choice.criterion] = average_file(choice.criterion, len(choice.epochs), till)
        folder.save_weights(name, state)
        averages[name.removesuffix(".pth")] = Average(str(folder.root / name), choice.criterion, [*choice.epochs])
    for criterion, name in largest.items():
        folder.link(name, average_file(criterion, till=till))
    return averages


def average_of(
    folder: RunFolder, choice: Choice, show: Show = show_nothing, read: Callable[[Location], State] | None = None
) -> State:
    """One mean, of epochs or over their steps. `read` stands in for `read_weights`."""
    from raytrain.nbest.step_means import window_mean
    from raytrain.store.weights import read_weights

    if choice.over_steps:
        return window_mean(folder, choice.epochs[0], choice.epochs[-1], show, read or read_weights)
    return average_epochs(folder, [choice], show, read)[0]


def average_epochs(
    folder: RunFolder,
    choices: Sequence[Choice],
    show: Show = show_nothing,
    read: Callable[[Location], State] | None = None,
) -> list[State]:
    """The mean of each choice. Every file is opened once, and before any sum, so pruning cannot pull one away."""
    from raytrain.nbest.mean import means
    from raytrain.nbest.parts import comparable
    from raytrain.store.weights import read_weights

    states, missing = {}, []
    for epoch, variant in sorted({(epoch, choice.criterion.variant) for choice in choices for epoch in choice.epochs}):
        name = epoch_file(epoch, variant)
        try:
            states[name] = (read or read_weights)(folder.root / name)
        except InputError:
            if not (folder.root / name).exists():
                missing.append(name)
            elif (weights := weights_in_checkpoints(folder, name)) is not None:
                show(Line(f"{folder.root / name} is damaged; using the checkpoint's weights", warning=True))
                states[name] = weights
            else:
                raise
    groups = [tuple(epoch_file(epoch, choice.criterion.variant) for epoch in choice.epochs) for choice in choices]
    if missing:
        choice = next(choice for choice, group in zip(choices, groups, strict=True) if set(group) & set(missing))
        raise MissingEpochs(
            f"{folder.root} lacks {', '.join(missing)}, needed to average the {len(choice.epochs)} best by "
            f"{choice.criterion}; restore what was deleted, or average fewer epochs with `raytrain average --n`",
            missing,
        )
    filled = comparable({folder.root / name: state for name, state in states.items()})
    found = means({file.name: state for file, state in filled.items()}, groups, folder.root, show, same_model=True)
    return [with_attributes(mean, mean, epochs=list(group)) for mean, group in zip(found, groups, strict=True)]
