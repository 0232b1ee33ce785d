"""What a run's events say: where the time went, and when the run started and stopped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.reporting.formatting import finite

Events = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class TimeSpent:
    """The main worker's time inside epochs."""

    parts: dict[str, float]
    rows_per_second: float | None
    audio_hours_per_second: float | None = None
    mfu: float | None = None

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def not_undone(events: Events, kind: str) -> list[Mapping[str, Any]]:
    """The events of one kind. A start from an earlier checkpoint undoes those after it, whose steps are taken again."""
    kept: list[Mapping[str, Any]] = []
    for event in events:
        if event.get("kind") in ("start", "went_back"):
            kept = [each for each in kept if _amount(each, "step") <= _amount(event, "step")]
        elif event.get("kind") == kind:
            kept.append(event)
    return kept


def epoch_events(events: Events) -> dict[int, Mapping[str, Any]]:
    epochs = {event["epoch"]: event for event in not_undone(events, "epoch") if type(event.get("epoch")) is int}
    return dict(sorted(epochs.items()))


def time_spent(events: Events) -> TimeSpent:
    kept = epoch_events(events).values()
    whole, data, valid, save, rows = (
        sum(_amount(event, key) for event in kept)
        for key in ("seconds", "data_seconds", "valid_seconds", "save_seconds", "rows")
    )
    parts = {
        "Training steps": max(0.0, whole - data - valid - save),
        "Waiting for data": data,
        "Validation": valid,
        "Saving": save,
    }
    kept_ids = set(map(id, kept))
    if undone := [event for event in events if event.get("kind") == "epoch" and id(event) not in kept_ids]:
        went_back = any(event.get("kind") == "went_back" for event in events)
        parts["Epochs that were undone" if went_back else "Epochs lost to restarts"] = sum(
            _amount(event, "seconds") for event in undone
        )
    training = whole - valid - save
    audio, mfu = _per_second(kept, "audio_seconds"), _per_second(kept, "peak_seconds")
    return TimeSpent(parts, rows / training if training > 0 else None, audio and audio / 3600, mfu)


def _per_second(events: Iterable[Mapping[str, Any]], key: str) -> float | None:
    """Over the training time of those epochs that have `key`."""
    having = [event for event in events if _amount(event, key)]
    seconds = sum(_amount(e, "seconds") - _amount(e, "valid_seconds") - _amount(e, "save_seconds") for e in having)
    return sum(_amount(event, key) for event in having) / seconds if seconds > 0 else None


def starts_and_stops(events: Events) -> list[tuple[float, str]]:
    entries = []
    for event in events:
        kind, step, workers = event.get("kind"), int(_amount(event, "step")), int(_amount(event, "workers"))
        if kind == "start":
            verb = f"Resumed after step {step:,}" if event.get("resumed") else "Started"
            text = f"{verb} on {workers} worker{'s' * (workers != 1)}"
        elif kind == "restart":
            text = f"Restarting: {event.get('reason', 'a worker was lost')}"
        elif kind == "went_back":
            text = f"Went back to epoch {event.get('epoch')}; the run as it was is in {event.get('aside')}"
        elif kind == "interrupted":
            text = f"Interrupted at step {step:,}"
        elif kind == "failed":
            text = "Failed"
        else:
            continue
        entries.append((_amount(event, "time"), text))
    return entries


def _amount(event: Mapping[str, Any], key: str) -> float:
    return finite(event.get(key)) or 0.0
