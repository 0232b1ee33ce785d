"""The `checkpoints/` folder. Each checkpoint is a folder whose manifest, written last, is its commit."""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from raytrain import __version__
from raytrain.display import Line, Show
from raytrain.errors import InputError, RunError
from raytrain.files import Location
from raytrain.store import atomic
from raytrain.store.names import FULL, GOING_BACK
from raytrain.store.records import to_json

FORMAT = 2  # the newest. A checkpoint with no sharded tensor is of format 1, so that earlier releases read it
MANIFEST = "manifest.json"
STATE = "state.pt"
_NAME = re.compile(r"([0-9]{6,})-step[0-9]+")
_SET_ASIDE = ".pruned"


class Damaged(RunError):
    """A checkpoint that is not what its manifest says."""


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    about: dict[str, Any]
    files: dict[str, dict[str, int]]
    config: str | None = None  # the text of the run's config.yaml when this was saved; release 0.1.0 kept none
    copies: Location | None = None  # a folder on this machine with verified copies of some files

    @property
    def epochs_ended(self) -> int:
        return self.about.get("epoch", 0) - bool(self.about.get("phase"))

    @property
    def name(self) -> str:
        return self.location.name

    def load(self, lazy: bool = False) -> dict[str, Any]:
        """The state, with its tensors memory-mapped. Changing them does not change the file.

        Sharded tensors are read into memory, or if `lazy` are given as `Sharded`, which reads any slice.
        """
        import torch

        from raytrain.store.slices import ShardFiles
        from raytrain.store.snapshot import decode_with_shards
        from raytrain.store.weights import local_file

        with atomic.storage_errors(self.location, "read"), local_file(self._nearest(STATE)) as path:
            encoded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return decode_with_shards(encoded, ShardFiles(self._nearest), lazy)

    def _nearest(self, name: str) -> Location:
        return self.copies / name if self.copies and (self.copies / name).exists() else self.location / name

    def verify(self, names: Iterable[str] | None = None, into: Location | None = None) -> None:
        """Check those files, or all, and on the way copy them `into` a local folder."""
        for name in self.files if names is None else names:
            expected = self.files[name]
            with atomic.storage_errors(self.location / name, "read"):  # an outage is no reason to give up progress
                try:
                    with (
                        (self.location / name).open() as file,
                        open((into / name).path, "xb") if into else nullcontext() as copy,
                    ):
                        shutil.copyfileobj(file, found := _Checksum(copy), atomic.BLOCK_BYTES)
                except FileNotFoundError:
                    raise Damaged(f"{name} is missing") from None
            if found.bytes != expected["bytes"]:
                raise Damaged(f"{name} has {found.bytes:,} bytes instead of {expected['bytes']:,}")
            if found.crc32 != expected["crc32"]:
                raise Damaged(f"{name} does not match its checksum")


Verify = Callable[[Checkpoint], None]  # raises Damaged


@dataclass
class Draft:
    """The folder of a checkpoint that is not committed yet, and the files of slices that are in it."""

    location: Location
    files: dict[str, dict[str, int]] = field(default_factory=dict)

    def write(self, name: str, tensors: Mapping[str, Any]) -> None:
        from raytrain.store.weights import write_safetensors

        def write(path: str) -> None:
            write_safetensors(tensors, path, self.location / name)
            with open(path, "rb") as file:
                shutil.copyfileobj(file, written, atomic.BLOCK_BYTES)

        written = _Checksum()
        atomic.write_atomic_by_path(self.location / name, write)
        self.files[name] = {"bytes": written.bytes, "crc32": written.crc32}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self.files.pop(name, None):
                atomic.remove(self.location / name)


class Checkpoints:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._whole: set[str] = set()  # written or verified by this object

    def names(self) -> list[str]:
        """The committed checkpoints, newest first."""
        return [name for name in self._folders() if (self.location / name / MANIFEST).exists()]

    def open(self, name: str) -> Checkpoint:
        location = self.location / name
        with atomic.storage_errors(location, "read"):
            raw = (location / MANIFEST).read_bytes()
        try:
            manifest = json.loads(raw)
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{location} has checkpoint format {manifest['format']}, from raytrain "
                    f"{manifest.get('raytrain', 'of a later version')}; this is raytrain {__version__}, which reads "
                    f"format {FORMAT}. Upgrade raytrain to resume this run"
                )
            if manifest["crc32"] == _manifest_checksum(manifest):
                return Checkpoint(location, manifest["about"], manifest["files"], manifest.get("config"))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            pass
        raise Damaged(f"{MANIFEST} is not as it was written")

    def peek(self) -> Checkpoint | None:
        """The newest whose manifest can be read, unverified. A run that is training may delete it at any time."""
        for name in self.names():
            with suppress(RunError, InputError):
                return self.open(name)
        return None

    def newest(self, show: Show, verify: Verify = Checkpoint.verify) -> Checkpoint | None:
        faults = []
        for name in self.names():
            try:
                checkpoint = self._verified(name, verify)
            except Damaged as damage:
                faults.append(f"checkpoint {self.location / name} is damaged: {damage}")
                continue
            for fault in faults:
                show(Line(f"{fault}; resuming from the one before, at step {checkpoint.about['step']}", warning=True))
            return checkpoint
        if faults:
            raise InputError(
                f"{'; '.join(faults)}. There is no other to resume from. The run's weights are untouched: restore "
                "checkpoints/ from a copy, train into another output, or start anew with --overwrite"
            )
        return None

    def begin(self, step: int) -> Draft:
        with atomic.storage_errors(self.location):
            earlier = self._folders()
            for name in set(earlier) - set(self.names()):  # left by a kill; the space may be needed now
                self._remove(name)
        return Draft(self.location / f"{_serial(earlier[0]) + 1 if earlier else 1:06d}-step{step}")

    def commit(
        self, state: dict[str, Any], about: dict[str, Any], config: str | None = None, draft: Draft | None = None
    ) -> None:
        """`draft` holds the slices of the sharded tensors in `state`."""
        import torch

        from raytrain.store.snapshot import encode

        encoded, committed = encode(state), self.names()
        draft = draft or self.begin(about["step"])
        location = draft.location
        with atomic.open_atomic(location / STATE) as file:
            torch.save(encoded, cast(BinaryIO, written := _Checksum(file)))
        manifest = {
            "format": FORMAT if draft.files else 1,
            "raytrain": __version__,
            "about": json.loads(to_json(about)),
            "files": {STATE: {"bytes": written.bytes, "crc32": written.crc32}, **draft.files},
        }
        text = to_json({**manifest, "crc32": _manifest_checksum(manifest), "config": config}, indent=2)
        atomic.write_atomic(location / MANIFEST, lambda file: file.write(text))
        self._whole.add(location.name)
        fallback = next((name for name in committed if self._is_whole(name)), None)
        for name in reversed(committed):
            if name != fallback:
                self._remove(name)

    def set_aside(self, file: Location) -> None:
        """Take a file out of the run, but keep it for as long as the checkpoint before the newest, which needs it."""
        names = self.names()
        if len(names) > 1:
            atomic.move(file, self.location / names[1] / f"{file.name}{_SET_ASIDE}")
        else:
            atomic.remove(file)

    def bring_back(self, file: Location) -> bool:
        for name in self._folders():
            kept = self.location / name / f"{file.name}{_SET_ASIDE}"
            if kept.exists():
                atomic.move(kept, file)
                return True
        return False

    def remove_all(self) -> None:
        """But for the whole states of earlier epochs."""
        for name in reversed(self._folders()):
            self._remove(name)

    def clear(self) -> None:
        for name in (GOING_BACK, FULL):
            atomic.remove(self.location / name)
        self.remove_all()
        if not self.location.names():
            atomic.remove(self.location)

    def _folders(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self.location.names()), key=_serial, reverse=True)

    def _verified(self, name: str, verify: Verify = Checkpoint.verify) -> Checkpoint:
        checkpoint = self.open(name)
        self._whole.discard(name)
        verify(checkpoint)
        self._whole.add(name)
        return checkpoint

    def _is_whole(self, name: str) -> bool:
        try:
            return name in self._whole or bool(self._verified(name))
        except Damaged:
            return False

    def _remove(self, name: str) -> None:
        atomic.remove(self.location / name / MANIFEST)  # first, so that a half-deleted one does not look damaged
        atomic.remove(self.location / name)


@dataclass
class _Checksum:
    """A file that counts what is written to it, and passes it on to `file`."""

    file: BinaryIO | None = None
    bytes: int = 0
    crc32: int = 0

    def write(self, data: Any) -> int:
        self.bytes += len(data)
        self.crc32 = zlib.crc32(data, self.crc32)
        return self.file.write(data) if self.file else len(data)

    def flush(self) -> None:
        """`torch.save` asks for this; closing the file does it."""


def _serial(name: str) -> int:
    return int(name.partition("-")[0])


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([manifest["about"], manifest["files"]], sort_keys=True).encode())
