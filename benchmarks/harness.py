"""What the benchmarks share: interleaved rounds, medians with their spread, plain tables, and the peers' Python.

samples = interleave({"raytrain": ours, "ESPnet": theirs}, rounds=5)  # each returns one figure
compare("Chunks a second", samples, against="ESPnet", higher_is_better=True)
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).resolve().parent.parent
PEERS_PYTHON = ROOT / ".peers" / "bin" / "python"
_CALL = """import importlib, json, sys
function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
print("\\n" + json.dumps(function(*json.loads(sys.argv[3]))))"""


def add_sizes(parser: argparse.ArgumentParser, rounds: int) -> None:
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="multiples of the data's size")
    parser.add_argument("--rounds", type=int, default=rounds)


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int = 5, warm_up: int = 0) -> dict[str, list[T]]:
    """Call each contender once a round, in a rotating order, so that a slow minute of the machine hits them all."""
    names = list(contenders)
    samples: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(-warm_up, rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            sample = contenders[name]()
            if turn >= 0:
                samples[name].append(sample)
    return samples


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def cpu_seconds(work: Callable[[], object]) -> float:
    """The processor time of all of this process's threads."""
    return seconds(work, time.process_time)


def compare(
    title: str, samples: Mapping[str, Sequence[float]], *, against: str, higher_is_better: bool = False
) -> dict[str, float]:
    """Print each contender's median, range and ratio to `against`, and return the ratios of the medians."""
    medians = {name: statistics.median(values) for name, values in samples.items()}
    ratios = {name: median / medians[against] if medians[against] else float("nan") for name, median in medians.items()}
    rows = [
        [name, number(medians[name]), f"{number(min(values))} to {number(max(values))}", f"{number(ratios[name])}x"]
        for name, values in samples.items()
    ]
    print(f"\n{title} ({'higher' if higher_is_better else 'lower'} is better; {len(samples[against])} rounds)")
    print(table(["", "median", "range", f"ratio to {against}"], rows), flush=True)
    return ratios


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left, the others to the right."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def machine() -> str:
    """One line on what the figures were measured on."""
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    model = models[0].partition(":")[2].strip() if models else platform.machine()
    return f"{os.cpu_count()} cores of {model}, {platform.system()}, Python {platform.python_version()}"


def has_peers() -> bool:
    return PEERS_PYTHON.exists()


def call(function: Callable[..., Any], *arguments: Any, peers: bool = False) -> Any:
    """Call a module-level function in a new process, with JSON for arguments and result.

    With `peers` it runs in the peers' Python, so its module must import raytrain only inside other functions.
    """
    spec = sys.modules[function.__module__].__spec__  # under `python -m`, the module's name is __main__
    module = spec.name if spec else function.__module__
    output = run_python("-c", _CALL, module, function.__name__, json.dumps(arguments), peers=peers)
    return json.loads(output.splitlines()[-1])


def run_python(*arguments: str | os.PathLike[str], peers: bool = False) -> str:
    """Run a script or `-m module` from the repository's root, and return what it printed."""
    if peers and not has_peers():
        raise SystemExit(f"the peers are not installed in {PEERS_PYTHON.parent.parent}; `make bench` installs them")
    python = PEERS_PYTHON if peers else sys.executable
    done = subprocess.run([python, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{python} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout
