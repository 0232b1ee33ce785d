"""What a state dict carries beside its entries, as attributes that `torch.save` keeps and no key shows.

Torch's `_metadata` has each module's version. Raytrain's own notes are:

    frozen    the checksum of the run's frozen parameters, which this state dict leaves out; 0 if it leaves out none
    epochs    the epoch files that it is the average of
    steps     of a running mean: the step after which it `began`, its `count` of steps, and the model's own `types`
    sharded   true if it was written from slices, so it may be too large for one process's memory
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_NOTES = "_raytrain"


def notes_of(state: Mapping[str, Any]) -> dict[str, Any]:
    return getattr(state, _NOTES, {})


def with_attributes(values: Mapping[Any, Any], original: Any, **notes: Any) -> OrderedDict[Any, Any]:
    """`values`, with all that `original` carries. `notes` replace its own, and None removes one."""
    state = OrderedDict(values)
    if hasattr(original, "_metadata"):
        vars(state)["_metadata"] = original._metadata
    if kept := {name: note for name, note in (notes_of(original) | notes).items() if note is not None}:
        vars(state)[_NOTES] = kept
    return state


def with_values(state: Mapping[str, Any], changes: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A copy of `state` that has the values of `changes` for the keys that both hold."""
    return with_attributes({key: changes.get(key, value) for key, value in state.items()}, state)
