"""A run's folder, on a disk or in an object store. It holds no absolute path of its own, so it can be moved."""

import json
import os
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from raytrain.config.yaml_text import dump_yaml, parse_yaml
from raytrain.display import Show, show_nothing
from raytrain.errors import InputError, RunError
from raytrain.files import Location
from raytrain.store import atomic, lock, names
from raytrain.store.checkpoints import Checkpoint, Checkpoints, Draft, Verify
from raytrain.store.history import LineCache
from raytrain.store.records import to_json
from raytrain.text import decode_text

WHICH_FOLDER = "give the folder that the config's output names"  # the cure for a folder that is not a run
# The first line of a run's config.yaml. A user's own folder may well hold a config.yaml too.
_HEADING = "# The resolved config of a raytrain run."
_IGNORED = ("cache", "logs", names.SET_ASIDE, ".DS_Store", "lost+found")
_appending = threading.Lock()


class DamagedFileWarning(UserWarning):
    """A run's file was cut short, and the checkpoint's copy stands in."""


class RunFolder:
    """Every write is atomic: a reader, or a resume after a kill, sees the old file or the new one."""

    def __init__(self, where: str | os.PathLike[str] | Location) -> None:
        self.root = Location.of(where)
        self.checkpoints = Checkpoints(self.root / names.CHECKPOINTS)
        self._copied: dict[str, object] = {}
        self._history_lines = LineCache(to_json)
        self._config: str | None = None  # as commits copy it

    def is_run(self) -> bool:
        config = self.read_bytes(names.CONFIG)
        if config is None:
            return False
        return bool(self.checkpoints.names()) or (self._text(names.CONFIG) or "").startswith(_HEADING)

    def is_empty(self) -> bool:
        """Absent, or with nothing but what a run leaves before it has written its config."""
        try:
            if self.root.exists() and not self.root.is_dir():
                return False
            found = self.root.names()
        except OSError as error:
            raise InputError(f"cannot open {self.root}: {error.strerror or error}") from None
        return all(name in _IGNORED or lock.is_lock(name) or atomic.is_temporary(name) for name in found)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with lock.hold(self.root):
            atomic.remove_abandoned(self.root)
            yield

    def clear(self) -> None:
        """Delete what raytrain wrote, but for caches and logs. In this order, a kill leaves no half run to resume."""
        atomic.remove(self.root / names.RESULT)
        atomic.remove(self.root / names.LATEST)
        self.checkpoints.clear()
        if (self.root / names.SAMPLES / "samples.json").exists():  # else the folder is a hook's own
            atomic.remove(self.root / names.SAMPLES)
        weights = filter(names.is_made_from_epochs, self.root.names())
        for name in (*weights, names.FROZEN, names.STATISTICS, names.REPORT, names.HISTORY, names.EVENTS, names.CONFIG):
            atomic.remove(self.root / name)

    def write_config(self, values: dict[str, Any]) -> None:
        self._config = f"{_HEADING}\n{dump_yaml(values)}"
        self.write_bytes(names.CONFIG, self._config.encode())

    def read_config(self) -> dict[str, Any]:
        """A file that was cut short may well parse, so it is compared with the checkpoint's copy."""
        raw, where = self.read_bytes(names.CONFIG), self.root / names.CONFIG
        if raw is None:
            raise InputError(f"{self.root} is not a run: it has no {names.CONFIG}; {WHICH_FOLDER}")
        checkpoint = self.checkpoints.peek()
        copy = (checkpoint.config or "").encode() if checkpoint else b""
        if copy.startswith(raw.rstrip(b"\0")) and copy.rstrip() != raw.rstrip() and copy:
            warnings.warn(f"{where} was cut short; using the checkpoint's copy", DamagedFileWarning, stacklevel=2)
            raw = copy
        values = parse_yaml(decode_text(raw, str(where)), str(where))
        without_end = (
            checkpoint and not copy and isinstance(values, dict) and "task" in values and "report" not in values
        )
        if not isinstance(values, dict) or without_end:
            raise InputError(
                f"{where} was cut short, or is not a config. Restore it from a copy, or run `raytrain train` on the "
                "run's original config with --accept-changes, which writes it again"
            )
        return values

    def write_history(self, history: list[dict[str, Any]]) -> None:
        self.write_bytes(names.HISTORY, b"".join(self._history_lines(history)))

    def read_history(self) -> list[dict[str, Any]]:
        """One entry an epoch. A score that was not finite is None."""
        if (history := self.lost_history()) is None:
            return self._history_in_file()
        message = f"{self.root / names.HISTORY} was cut short; using the checkpoint's copy"
        warnings.warn(message, DamagedFileWarning, stacklevel=2)
        return json.loads(to_json(history))

    def lost_history(self) -> list[dict[str, Any]] | None:
        """The newest checkpoint's history, if the end of history.jsonl, which is written before it, is missing."""
        checkpoint = self.checkpoints.peek()
        if checkpoint is None:
            return None
        text = (self.read_bytes(names.HISTORY) or b"").decode(errors="replace")
        last = _parse(text.rstrip().rpartition("\n")[2].lstrip("\ufeff") or "{}")
        reached = last.get("epoch", 0) if last is not None else None
        if type(reached) is int and reached >= checkpoint.epochs_ended:
            return None
        with suppress(RunError, InputError):  # then the file is all there is
            checkpoint = self.checkpoints.newest(show_nothing)
            history = checkpoint.load(lazy=True).get("history") if checkpoint else None
            if history is not None and (type(reached) is not int or (history and history[-1]["epoch"] > reached)):
                return history
        return None

    def _history_in_file(self) -> list[dict[str, Any]]:
        history = []
        for number, text in enumerate((self._text(names.HISTORY) or "").split("\n"), 1):
            if text.strip():
                line = _parse(text)
                if line is None or type(line.get("epoch")) is not int:
                    raise InputError(
                        f"{self.root / names.HISTORY} line {number}: not a JSON object with an epoch; "
                        "mend or delete the line"
                    )
                history.append(line)
        return history

    def write_result(self, result: dict[str, Any]) -> None:
        self.write_bytes(names.RESULT, to_json(result, indent=2))

    def read_result(self) -> dict[str, Any] | None:
        """None if there is none, or only a damaged one: all of it can be made again from the rest of the run."""
        try:
            return _parse(self._text(names.RESULT) or "")
        except InputError:
            return None

    def add_event(self, kind: str, **values: Any) -> None:
        self.append(names.EVENTS, to_json({"kind": kind, "time": round(time.time(), 3), **values}))

    def read_events(self) -> list[dict[str, Any]]:
        """Without any line that a kill or a full disk cut short."""
        lines = (self.read_bytes(names.EVENTS) or b"").decode(errors="replace").split("\n")
        return [event for event in map(_parse, lines) if event is not None]

    def append(self, name: str, lines: bytes) -> None:
        """Add whole lines to a log. On a disk this is the one write that a kill can cut short."""
        location = self.root / name
        with _appending, atomic.storage_errors(location):
            if not location.is_local:
                self.write_bytes(name, (self.read_bytes(name) or b"") + lines)
                return
            os.makedirs(location.parent.path, exist_ok=True)
            with open(location.path, "a+b") as file:
                torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
                file.write(b"\n" * torn + lines)

    def read_bytes(self, name: str) -> bytes | None:
        with atomic.storage_errors(self.root / name, "read"):
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return (self.root / name).read_bytes()
            return None

    def write_bytes(self, name: str, data: bytes) -> None:
        atomic.write_atomic(self.root / name, lambda file: file.write(data))

    def save_weights(self, name: str, state: Mapping[str, Any]) -> None:
        from raytrain.store.weights import save_weights

        save_weights(self.root / name, state)

    def link(self, target: str, name: str) -> None:
        """Make `name` stand for the file `target`: a relative link, or a copy where there are no links."""
        source, location = self.root / target, self.root / name
        if atomic.symlink(os.path.relpath(source.path, location.parent.path), location):
            return
        info = source.info()
        version = (target, info.size, info.mtime_ns)
        # The best epoch often stays the same for long, and is not copied again each time.
        if names.epoch_of(target) is None or self._copied.get(name) != version or not location.exists():
            atomic.copy(source, location)
            self._copied[name] = version

    def commit(self, state: dict[str, Any], about: dict[str, Any], draft: Draft | None = None) -> None:
        """Write a checkpoint, and only then delete all others but the newest whole one."""
        with atomic.storage_errors(self.checkpoints.location):
            self._config = self._config or self._text(names.CONFIG)
            self.checkpoints.commit(state, about, self._config, draft)

    def newest_checkpoint(self, show: Show = show_nothing, verify: Verify = Checkpoint.verify) -> Checkpoint | None:
        """The newest whole checkpoint; None only if training from the start would overwrite no committed epoch."""
        checkpoint = self.checkpoints.newest(show, verify)
        # Before the first commit, a run can only have written the files of one epoch.
        epochs = [names.epoch_of(name) for name in self.root.names() if names.is_weights_file(name)]
        if checkpoint is None and (None in epochs or len(set(epochs)) > 1):
            raise InputError(
                f"{self.root} has trained epochs, but no checkpoint to go on from. Restore {names.CHECKPOINTS}/ from "
                "a copy, train into another output, or start anew with --overwrite"
            )
        return checkpoint

    def checkpoint(self, name: str) -> Checkpoint:
        return self.checkpoints.open(name)

    def _text(self, name: str) -> str | None:
        raw = self.read_bytes(name)
        return None if raw is None else decode_text(raw, str(self.root / name))


def _parse(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
