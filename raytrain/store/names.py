"""What the files of a run folder are called."""

import hashlib
import re
from collections.abc import Iterable

from raytrain.config.criterion import Criterion

CONFIG = "config.yaml"
HISTORY = "history.jsonl"
RESULT = "result.json"
EVENTS = "events.jsonl"
REPORT = "report.html"
STATISTICS = "statistics.json"
LATEST = "latest.pth"
FROZEN = "frozen_parameters.pth"
CHECKPOINTS = "checkpoints"
FULL = "full"  # this and the next lie in CHECKPOINTS
GOING_BACK = "going_back.json"
SET_ASIDE = "set_aside"
SAMPLES = "samples"
STEP_MEAN = "step_mean"  # as in 3epoch.step_mean.pth
SEARCH_JOURNAL = "search.partial.json"
CANDIDATE = "search.partial.pth"

_EPOCH = re.compile(r"([1-9][0-9]*)epoch(?:\.(\w+))?\.pth")
_RANKED = re.compile(r"(train|valid(_\w+)?)\..+\.(best|search|ave|ave_[0-9]+best)(\.till[0-9]+epoch)?\.pth")
_SEARCH_RECORD = re.compile(r"valid(_\w+)?\..+\.search(\.till[0-9]+epoch)?\.json")
_WINDOW = re.compile(r"steps\.[0-9]+to[0-9]+epoch\.pth")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%]')
_MAX_STEM_BYTES = 150  # of the 255 that a file's name may have; the rest is for endings and temporary names


def epoch_file(epoch: int, variant: str = "") -> str:
    return f"{epoch}epoch.{variant}.pth" if variant else f"{epoch}epoch.pth"


def epoch_of(name: str) -> int | None:
    """The epoch whose weights `name` holds, or None if it is not an epoch file."""
    match = _EPOCH.fullmatch(name)
    return int(match[1]) if match else None


def epochs_with(variant: str, files: Iterable[str]) -> list[int]:
    """In order, the epochs whose file of that variant is among `files`."""
    return sorted(epoch for name in files if (epoch := epoch_of(name)) and name == epoch_file(epoch, variant))


def best_file(criterion: Criterion) -> str:
    return f"{_stem(criterion)}.best.pth"


def average_file(criterion: Criterion, n: int | None = None, till: int | None = None) -> str:
    """`valid.loss.ave_3best.pth`; without `n`, the largest average; with `till`, an average of the epochs so far."""
    kind = "ave" if n is None else f"ave_{n}best"
    return f"{_stem(criterion)}.{kind}{'' if till is None else f'.till{till}epoch'}.pth"


def window_file(first: int, last: int) -> str:
    return f"steps.{first}to{last}epoch.pth"


def search_file(criterion: Criterion, till: int | None = None) -> str:
    return f"{_stem(criterion)}.search{'' if till is None else f'.till{till}epoch'}.pth"


def search_record(weights: str) -> str:
    """The file that says how a search found these weights."""
    return f"{weights.removesuffix('.pth')}.json"


def is_search_record(name: str) -> bool:
    return _SEARCH_RECORD.fullmatch(name) is not None


def is_made_from_epochs(name: str) -> bool:
    """Whether this is one of a run's weight files, or what a search or `average --window` leaves beside them."""
    others = name in (SEARCH_JOURNAL, CANDIDATE) or _WINDOW.fullmatch(name) is not None
    return others or is_weights_file(name) or is_search_record(name)


def part_file(name: str, prefix: str) -> str:
    """`valid.loss.ave.gen.pth`, for the module `gen` of `valid.loss.ave.pth`."""
    stem, _, ending = name.rpartition(".")
    part = f"{stem}.{_UNSAFE.sub('_', prefix.strip('.'))}.{ending}"
    return part_file(part, "part") if is_weights_file(part) else part


def is_weights_file(name: str) -> bool:
    """Whether a run writes weights under this name."""
    return name == LATEST or epoch_of(name) is not None or _RANKED.fullmatch(name) is not None


def _stem(criterion: Criterion) -> str:
    # Escaped rather than replaced, so that `wer/clean` and `wer_clean` get different files.
    stem = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", criterion.name).encode()
    if len(stem) > _MAX_STEM_BYTES:
        stem = stem[: _MAX_STEM_BYTES - 9] + b"~" + hashlib.sha256(stem).hexdigest()[:8].encode()
    return stem.decode(errors="ignore")
