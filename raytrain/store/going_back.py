"""Takes a run back to the whole state of an earlier epoch. The run as it was is kept in `set_aside/`.

A journal is written first and removed last, and each stage may be repeated. So whoever next holds the lock finishes
what a kill cut short, and nobody goes back a second time.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from raytrain.display import Line, Show
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.store import atomic, names
from raytrain.store.checkpoints import MANIFEST, Damaged
from raytrain.store.folder import RunFolder
from raytrain.store.full_states import FullState, FullStates
from raytrain.store.records import to_json
from raytrain.store.repair import is_whole

_JOURNAL = f"{names.CHECKPOINTS}/{names.GOING_BACK}"
_OF_AN_EPOCH = re.compile(r"(?:(?:train|valid).+\.till|steps\.[0-9]+to)?([1-9][0-9]*)epoch\..+")  # or of those up to it
_BY_A_CRITERION = re.compile(r"(?:train|valid(?:_\w+)?)\..+\.[\w-]+\.\w+")  # such as valid.loss.search.json
_OF_THE_END = (names.RESULT, names.REPORT, names.SEARCH_JOURNAL, names.CANDIDATE)
_OF_ALL_EPOCHS = (names.CONFIG, names.HISTORY, names.EVENTS, names.STATISTICS, names.FROZEN)


@dataclass(frozen=True)
class _Journal:
    epoch: int
    aside: str  # relative to the run
    copied: bool = False  # all is in `aside`, and the run itself may have been changed

    def write(self, folder: RunFolder) -> None:
        folder.write_bytes(_JOURNAL, to_json(asdict(self)))


def go_back(folder: RunFolder, state: FullState, show: Show) -> None:
    """For the driver that holds the lock, with a state that it has verified."""
    with atomic.storage_errors(folder.root):
        taken = [int(name) for name in (folder.root / names.SET_ASIDE).names() if name.isdecimal()]
    journal = _Journal(state.epoch, f"{names.SET_ASIDE}/{max(taken, default=0) + 1}")
    journal.write(folder)
    _carry_out(folder, journal, state, show)


def finish_going_back(folder: RunFolder, show: Show) -> int | None:
    """If a kill cut `go_back` short, finish it and return its epoch."""
    if (raw := folder.read_bytes(_JOURNAL)) is None:
        return None
    try:
        journal = _Journal(**json.loads(raw))
    except (ValueError, TypeError):
        raise InputError(f"{folder.root / _JOURNAL} is damaged; delete it, and give --from-epoch again") from None
    _carry_out(folder, journal, FullStates(folder).verified(journal.epoch), show)
    return journal.epoch


def _carry_out(folder: RunFolder, journal: _Journal, state: FullState, show: Show) -> None:
    aside, step = folder.root / journal.aside, state.checkpoint.about["step"]
    with atomic.storage_errors(folder.root):
        if not journal.copied:
            _set_aside(folder, aside, state.epoch)
            replace(journal, copied=True).write(folder)
        _remove_later(folder, state.epoch)
        _restore(folder, state)
        if not any(event.get("aside") == journal.aside for event in folder.read_events()[-1:]):
            folder.add_event("went_back", epoch=state.epoch, step=step, aside=journal.aside)
        atomic.remove(folder.root / _JOURNAL)
    show(Line(f"went back to epoch {state.epoch} (step {step}); the run as it was is in {aside}"))


def _set_aside(folder: RunFolder, aside: Location, epoch: int) -> None:
    """The copy is a run of its own, with the whole states of the later epochs."""
    root, states = folder.root, FullStates(folder)
    later = set(states.names_after(epoch))
    for each in states.epochs():
        with suppress(Damaged):
            later.update(states.open(each).weights if each > epoch else ())
    own = [name for name in root.names() if name in _OF_ALL_EPOCHS or _is_later(name, 0)]
    own += [f"{names.CHECKPOINTS}/{name}" for name in folder.checkpoints.names()]
    own += [f"{names.CHECKPOINTS}/{names.FULL}/{name}" for name in sorted(later)]
    own += ["logs", *([names.SAMPLES] if _samples_are_later(folder, 0) else [])]
    for name in (file for each in own for file in _files(root, each)):
        if name == names.EVENTS or name.startswith("logs/"):  # these are changed in place, so no link would do
            atomic.copy(root / name, aside / name)
        else:
            atomic.duplicate(root / name, aside / name)


def _remove_later(folder: RunFolder, epoch: int) -> None:
    """Links go before their targets. The hooks cut their own logs back."""
    later = [name for name in folder.root.names() if _is_later(name, epoch)]
    for name in sorted(later, key=lambda name: (name != names.RESULT, name[0].isdigit())):
        atomic.remove(folder.root / name)
    if _samples_are_later(folder, epoch):
        atomic.remove(folder.root / names.SAMPLES)
    folder.checkpoints.remove_all()
    FullStates(folder).forget_after(epoch)


def _restore(folder: RunFolder, state: FullState) -> None:
    checkpoint = state.checkpoint
    for name in state.weights:
        if not is_whole(folder.root / name):
            atomic.duplicate(FullStates(folder).location / name, folder.root / name)
    folder.write_history(checkpoint.load(lazy=True)["history"])
    if checkpoint.config:
        folder.write_bytes(names.CONFIG, checkpoint.config.encode())
    for name in (*checkpoint.files, MANIFEST):
        atomic.duplicate(checkpoint.location / name, folder.checkpoints.location / state.name / name)


def _is_later(name: str, epoch: int) -> bool:
    """Whether this file of the run's root was made from anything after `epoch`, or may have been."""
    if match := _OF_AN_EPOCH.fullmatch(name):
        return int(match[1]) > epoch
    return name in _OF_THE_END or name.startswith("latest.") or _BY_A_CRITERION.fullmatch(name) is not None


def _samples_are_later(folder: RunFolder, epoch: int) -> bool:
    with suppress(ValueError, KeyError, TypeError):  # then the folder is a hook's own
        return json.loads(folder.read_bytes(f"{names.SAMPLES}/samples.json") or b"")["epoch"] > epoch
    return False


def _files(root: Location, name: str) -> Iterator[str]:
    if (root / name).is_dir():
        for inner in (root / name).names():
            if not atomic.is_temporary(inner):
                yield from _files(root, f"{name}/{inner}")
    elif (root / name).exists():
        yield name
