"""What the fault campaign demands of a run folder: whole after any kill, and in the end the unbroken run's."""

import json
from pathlib import Path

import torch

from raytrain.store.folder import RunFolder

_TIMED = ("time.", "rows_per_second", "audio_hours_per_second", "mfu", "peak_memory")
_PARTS = ("optimizer", "scheduler", "scaler")  # of a checkpoint; with several optimizers, `optimizer.NAME`


def check_whole(run: Path) -> None:
    """Raises if any file under a final name is torn, a link dangles, or the newest checkpoint is damaged."""
    folder, warnings = RunFolder(run), []
    if not (folder.is_run() or folder.is_empty()):
        raise AssertionError(f"{run} is neither a run nor empty")
    for path in run.glob("*.pth"):
        torch.load(path, weights_only=True)
    for path in run.glob("result.json"):
        json.loads(path.read_text())
    folder.read_history()
    if checkpoint := folder.newest_checkpoint(warnings.append):
        checkpoint.load()
    if warnings:
        raise AssertionError(warnings[0].text)


def outcome(run: Path) -> dict[str, object]:
    """All of a finished run that must not depend on what happened to it."""
    found: dict[str, object] = {path.name: _bits(torch.load(path, weights_only=True)) for path in run.glob("*.pth")}
    found["history.jsonl"] = (run / "history.jsonl").read_bytes()
    found["result.json"] = json.loads((run / "result.json").read_text())
    state = RunFolder(run).newest_checkpoint().load()
    found |= {name: _bits(state[name]) for name in state if name.partition(".")[0] in _PARTS}
    for path in run.glob("logs/metrics.jsonl"):
        lines = map(json.loads, path.read_text().splitlines())
        found[path.name] = list(map(without_times, lines))
    return found


def without_times(line: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in line.items() if not key.startswith(_TIMED)}


def differences(run: Path, expected: dict[str, object]) -> list[str]:
    found = outcome(run)
    return sorted(name for name in found | expected if found.get(name) != expected.get(name))


def _bits(value: object) -> object:
    if isinstance(value, dict):
        return {key: _bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_bits(item) for item in value]
    return (value.dtype, value.shape, value.numpy().tobytes()) if torch.is_tensor(value) else value
