"""The mean of the weights over every step of some epochs, from the running means that `step_average` saves."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from raytrain.display import Progress, Show
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.nbest.parts import comparable
from raytrain.nbest.spectral_norm import fit_spectral_norms
from raytrain.store.folder import RunFolder
from raytrain.store.names import STEP_MEAN, epoch_file, epochs_with
from raytrain.store.notes import notes_of, with_attributes
from raytrain.store.snapshot import view_of


class NoWindow(InputError):
    """The run's files do not give the mean over these epochs' steps."""


def window_mean(
    folder: RunFolder, first: int, last: int, show: Show, read: Callable[[Location], Any]
) -> Mapping[str, Any]:
    """Over the steps of epochs `first` to `last`: (e E - s S) / (e - s), of the means S and E over s and e steps.

    What the hook does not average, such as a counter, is the last epoch's.
    """
    kept, ends = epochs_with(STEP_MEAN, folder.root.names()), [epoch for epoch in (first - 1, last) if epoch]
    if not kept:
        raise NoWindow(f"{folder.root} has no means over steps; train with `hooks: [step_average]`")
    if not set(ends) <= set(kept):
        raise NoWindow(
            f"--window {first}-{last} needs the running means after epoch {' and '.join(map(str, ends))}, and "
            f"{folder.root} has those after {', '.join(map(str, kept))}. An epoch has one if it was saved with "
            "step_average, and is kept or comes before one that is"
        )
    files = [folder.root / epoch_file(epoch, STEP_MEAN) for epoch in ends]
    *starts, end = comparable({file: read(file) for file in files}).values()
    start: Mapping[str, Any] = starts[0] if starts else {}
    before, after = notes_of(start).get("steps", {"began": 0, "count": 0}), notes_of(end)["steps"]
    if before["began"] != after["began"] or before["count"] >= after["count"]:
        raise NoWindow(f"step_average did not run all through --window {first}-{last}, or took none of its steps")
    mean: dict[str, Any] = {}
    tied: dict[Hashable, torch.Tensor] = {}
    for done, (key, value) in enumerate(end.items()):
        show(Progress("averaging", done, len(end)))
        if key not in after["types"]:
            mean[key] = value.clone() if torch.is_tensor(value) and value.dim() == 1 else value  # u and v get written
            continue
        if (view := view_of(value)) not in tied:
            total = value * after["count"]
            if start:
                total.sub_(start[key], alpha=before["count"])
            tied[view] = total.div_(after["count"] - before["count"]).to(getattr(torch, after["types"][key]))
        mean[key] = tied[view]
    fit_spectral_norms(mean, end)
    show(Progress("averaging", len(end), len(end)))
    return with_attributes(mean, end, steps=None)
