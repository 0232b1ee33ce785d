"""`checkpoints/full/`: the whole states that `checkpoint.full_every` keeps, to which a run can go back.

`full/5/` is the checkpoint of epoch 5, and `full/5.json`, written last, lists the epoch files that the run had then.
Those lie in `full/` too, once each, because retention will delete them from the run when better epochs come.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from raytrain.errors import InputError
from raytrain.store import atomic, names
from raytrain.store.checkpoints import MANIFEST, Checkpoint, Checkpoints, Damaged
from raytrain.store.folder import RunFolder
from raytrain.store.records import to_json
from raytrain.store.repair import is_whole

_LISTING = re.compile(r"([1-9][0-9]*)\.json")
_OF_AN_EPOCH = re.compile(r"([1-9][0-9]*)(?:\.json|epoch\..*)?")
_EPOCH_WEIGHTS = re.compile(r"([1-9][0-9]*)epoch\.(?:.+\.)?pth")


@dataclass(frozen=True)
class FullState:
    epoch: int
    checkpoint: Checkpoint
    name: str  # that the checkpoint had in `checkpoints/`
    weights: list[str]


class FullStates:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.location = folder.checkpoints.location / names.FULL

    def epochs(self) -> list[int]:
        return sorted(int(match[1]) for match in map(_LISTING.fullmatch, self.location.names()) if match)

    def catch_up(self, epochs_ended: int, every: int | None) -> None:
        """On a resume: forget the epochs that will be trained again, and keep a state that a kill came in front of."""
        with atomic.storage_errors(self.location):
            self.forget_after(epochs_ended)
            self.keep_if_due(epochs_ended, every)

    def keep_if_due(self, epoch: int, every: int | None) -> None:
        """Keep the newest checkpoint, if it is that of the end of `epoch`. On a disk nothing is copied."""
        with atomic.storage_errors(self.location):
            if not every or not epoch or epoch % every or (self.location / f"{epoch}.json").exists():
                return
            checkpoint, root = self._folder.checkpoints.peek(), self._folder.root
            if checkpoint is None or checkpoint.about["epoch"] != epoch or checkpoint.about.get("phase"):
                return
            for name in (*checkpoint.files, MANIFEST):
                atomic.duplicate(checkpoint.location / name, self.location / str(epoch) / name)
            found = [match for match in map(_EPOCH_WEIGHTS.fullmatch, root.names()) if match]
            weights = [match[0] for match in found if int(match[1]) <= epoch]
            for name in sorted(set(weights) - set(self.location.names())):
                atomic.duplicate(root / name, self.location / name)
            listing = to_json({"checkpoint": checkpoint.name, "weights": weights})
            atomic.write_atomic(self.location / f"{epoch}.json", lambda file: file.write(listing))

    def forget_after(self, epoch: int) -> None:
        for name in sorted(self.names_after(epoch), key=lambda name: not _LISTING.fullmatch(name)):  # listings first
            atomic.remove(self.location / name)

    def names_after(self, epoch: int) -> list[str]:
        """The files and folders of later epochs."""
        found = map(_OF_AN_EPOCH.fullmatch, self.location.names())
        return [match[0] for match in found if match and int(match[1]) > epoch]

    def open(self, epoch: int) -> FullState:
        """Unverified. Raises `Damaged`."""
        with atomic.storage_errors(self.location, "read"):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                listing = json.loads((self.location / f"{epoch}.json").read_bytes())
                if (self.location / str(epoch) / MANIFEST).exists():
                    checkpoint = Checkpoints(self.location).open(str(epoch))
                    return FullState(epoch, checkpoint, listing["checkpoint"], listing["weights"])
            raise Damaged(f"{epoch}.json or {epoch}/{MANIFEST} is missing or cut short")

    def verified(self, epoch: int) -> FullState:
        """The state of `epoch`, with all that going back to it needs; or a refusal that names the other epochs."""
        kept, root = self.epochs(), self._folder.root
        others = ", ".join(str(each) for each in kept if each != epoch)
        cure = f"epochs that have one: {others}" if others else "no other has one, which checkpoint.full_every keeps"
        if epoch not in kept:
            raise InputError(f"--from-epoch: {root} has no whole state of epoch {epoch}; {cure}")
        try:
            state = self.open(epoch)
            state.checkpoint.verify()
            for name in state.weights:
                if not (is_whole(root / name) or is_whole(self.location / name)):
                    raise Damaged(f"{name} is missing or cut short")
        except Damaged as damage:
            raise InputError(
                f"--from-epoch: the whole state of epoch {epoch} in {self.location} is damaged: {damage}; {cure}"
            ) from None
        return state
