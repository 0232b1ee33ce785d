"""A seeded campaign of SIGKILLs. Every run must end with the weights, averages, history and logs of an unbroken one.

By default the runs are `workers: 0`, for volume. With `--ray` they have 3 workers on one local cluster, and workers,
data tasks and drivers are killed. The runs take the setups in turn. Exits with status 1 if any run differs, and then
keeps the folders.
"""

import argparse
import importlib
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import harness
from benchmarks.fault_checks import check_whole, differences, outcome
from benchmarks.fault_run import Kill, drive
from benchmarks.fault_setups import SETUPS, configure, write_data
from raytrain import Config
from raytrain.cluster.connect.embedded import LOOPBACK, Embedded
from raytrain.config.cluster import ClusterConfig
from raytrain.store.folder import RunFolder

# How often each moment comes, at least, between any step and the end of the run.
MOMENTS = {"step": 3, "save": 14, "pruning": 8, "validation": 6, "averaging": 12, "read": 150}
TIMED = "a random time"
DAMAGED = "newest checkpoint truncated after a kill"
_PRELOADED = ("raytrain.driver.fit", "raytrain.hooks.ema", "raytrain.nbest.mean", "pyarrow.compute", "torch._dynamo")
# On Ray, as (victim, moment).
ON_RAY = [
    ("worker", "step"),
    ("data task", "read"),
    ("driver", "averaging"),
    ("worker", "save"),
    ("driver", "step"),
    ("data task", "read"),
    ("worker", "pruning"),
    ("driver", "averaging"),
    ("worker", "validation"),
    ("driver", "save"),
    ("data task", "read"),
    ("driver", "pruning"),
    ("driver", "validation"),
]

Tally = Counter[tuple[str, str]]


def draw(rng: random.Random, victim: str, moment: str, steps: int, workers: int) -> Kill:
    step = 0 if moment in ("read", "averaging") else rng.randrange(steps - MOMENTS["step"])
    rank = rng.randrange(workers) if moment in ("step", "validation") else 0  # the main worker does the writing
    return Kill(victim, moment, step, rng.randint(1, MOMENTS[moment]), rank)


def forked(config: Config, seconds: float | None) -> int:
    """A driver forked from this process, which has imported torch and trained nothing. Returns its status."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(os.open(Path(config.output).with_name("driver.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            if seconds:
                timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
                timer.start()
            drive(config)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def survive(config: Config, kills: list[Kill], delays: list[float], rng: random.Random) -> Tally:
    """Run the same command until it succeeds. Returns the kills that took place."""
    run, tally = Path(config.output), Tally()
    run.parent.mkdir(exist_ok=True)
    for index, kill in enumerate(kills):
        kill.arm(run.parent, str(index))
    deaths, damaged = 0, False
    while (status := forked(config, delays.pop() if delays else None)) != 0:
        if status != -signal.SIGKILL:
            raise AssertionError(f"the driver ended with status {status}; see {run.parent / 'driver.log'}")
        deaths += 1
        if config.cluster.workers == 0 and not damaged:  # on Ray, the dead driver's workers may still be writing
            check_whole(run)
            saved = sorted(run.glob("checkpoints/*/manifest.json"))
            if damaged := len(saved) > 1 and rng.random() < 0.1:
                os.truncate(saved[-1].with_name("state.pt"), 100)
                tally["", DAMAGED] += 1
    for path in run.parent.glob("*.fired"):
        kill = Kill(**json.loads(path.read_text()))
        tally[kill.victim, kill.moment] += 1
    tally["driver", TIMED] = deaths - sum(count for (victim, _), count in tally.items() if victim == "driver")
    return +tally


class Unbroken(NamedTuple):
    seconds: float
    steps: int
    outcome: dict[str, object]


def run_unbroken(folder: Path, cluster: dict, setup: str) -> Unbroken:
    trial = folder / f"unbroken-{setup}-{cluster['workers']}"
    if not (done := trial / "seconds").exists():
        shutil.rmtree(trial, ignore_errors=True)
        config = configure(setup, folder, trial, cluster)
        done.write_text(str(harness.seconds(lambda: survive(config, [], [], random.Random(0)))))
    return Unbroken(
        float(done.read_text()), RunFolder(trial / "run").read_history()[-1]["step"], outcome(trial / "run")
    )


def campaign(folder: Path, cluster: dict, plans: Iterator[tuple[str, str]], arguments: argparse.Namespace) -> bool:
    rng, workers = random.Random(arguments.seed), cluster["workers"]
    unbroken_run, setups = cache(partial(run_unbroken, folder, cluster)), itertools.cycle(arguments.setups)
    tally, failures, runs = Tally(), 0, 0
    by_setup: dict[str, list[int]] = {setup: [] for setup in arguments.setups}  # each good run's kills
    while (left := arguments.kills - _kills(tally)) > 0 and failures < 5 and runs < arguments.kills + 5:
        runs, setup = runs + 1, next(setups)
        unbroken, trial = unbroken_run(setup), folder / f"seed{arguments.seed}-workers{workers}-run{runs}-{setup}"
        # On Ray a run takes long to start, so each setup gets one, with its share of the kills.
        wanted = -(-left // max(len(by_setup) - runs + 1, 1)) if workers else rng.randint(1, 6)
        plan = list(itertools.islice(plans, min(left, wanted)))
        kills = [draw(rng, *each, unbroken.steps, max(workers, 1)) for each in plan if each[1] != TIMED]
        delays = [rng.uniform(0.001, unbroken.seconds / 2) for _, moment in plan if moment == TIMED]
        try:
            tally += (own := survive(configure(setup, folder, trial, cluster), kills, delays, rng))
            if different := differences(trial / "run", unbroken.outcome):
                raise AssertionError(f"differs from the unbroken run in {', '.join(different)}")
            by_setup[setup].append(_kills(own))
        except Exception as error:
            failures += 1
            print(f"FAILED {trial}: {error!r}\n  {kills}", flush=True)
    rows = [[", ".join(filter(None, key)), tally[key]] for key in sorted(tally)]
    print(harness.table(["killed, during", "times"], rows), end="\n\n")
    rows = [[setup, len(counts), sum(counts)] for setup, counts in by_setup.items()]
    print(harness.table(["setup", "runs with the same bits", "their kills"], rows), end="\n\n")
    print(f"{_kills(tally)} kills in {runs} runs with workers: {workers}; {runs - failures} ended with the same bits")
    return failures == 0 and _kills(tally) >= arguments.kills


def _kills(tally: Tally) -> int:
    return tally.total() - tally["", DAMAGED]


@contextmanager
def ray_cluster() -> Iterator[str]:
    """On loopback, and outliving the drivers: the next one starts while the last one's workers may still be there."""
    cluster = Embedded(ClusterConfig(workers=3, device="cpu"))
    try:
        loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": LOOPBACK}
        os.environ.update({**cluster.environment, **loopback, "RAY_USAGE_STATS_ENABLED": "0"})
        yield cluster.ready()["address"]
    finally:
        cluster.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="3 workers on Ray; each kill costs a restart")
    parser.add_argument("--kills", type=int, help="default: 200, or 20 with --ray")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS), help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the runs here, and go on with those that it has")
    arguments = parser.parse_args()
    arguments.kills = (20 if arguments.ray else 200) if arguments.kills is None else arguments.kills
    folder = (arguments.folder or Path(tempfile.mkdtemp(prefix="raytrain-faults-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "valid.parquet").exists():
        write_data(folder)
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for name in _PRELOADED:
        importlib.import_module(name)
    if arguments.ray:
        with ray_cluster() as address:
            same = campaign(folder, {"workers": 3, "address": address}, itertools.cycle(ON_RAY), arguments)
    else:
        plans = itertools.cycle(("driver", moment) for moment in (*MOMENTS, TIMED))
        same = campaign(folder, {"workers": 0}, plans, arguments)
    if same and not arguments.folder:
        shutil.rmtree(folder)
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    main()
