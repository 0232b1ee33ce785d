"""The fault campaign on Ray: one cluster on loopback, which outlives the drivers that are killed on it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import harness
from benchmarks.fault_run import drive
from raytrain import Config
from raytrain.cluster.embedded import LOOPBACK, Embedded
from raytrain.config.cluster import ClusterConfig

PLANS = [
    ("worker", "step"),
    ("data task", "read"),
    ("worker", "save"),
    ("driver", "averaging"),
    ("worker", "pruning"),
    ("driver", "step"),
    ("data task", "read"),
    ("worker", "validation"),
    ("driver", "save"),
    ("driver", "averaging"),
    ("driver", "pruning"),
    ("data task", "read"),
    ("driver", "validation"),
]


@contextmanager
def started() -> Iterator[str]:
    """Yields the cluster's address, and puts what a driver needs to connect into this process's environment."""
    cluster = Embedded(ClusterConfig(workers=3, device="cpu"))
    try:
        loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": LOOPBACK}
        os.environ.update({**cluster.environment, **loopback, "RAY_USAGE_STATS_ENABLED": "0"})
        yield cluster.ready()["address"]
    finally:
        cluster.stop()


def spawned(config: Config, seconds: float | None) -> int:
    """A driver in a new interpreter, as a user would start it. The next follows at once, while its workers live."""
    command = [sys.executable, "-m", __name__, json.dumps(config.to_dict())]
    with open(Path(config.output).with_name("driver.log"), "ab") as log:
        return subprocess.run(command, cwd=harness.ROOT, stdout=log, stderr=log).returncode


if __name__ == "__main__":
    drive(Config.from_dict(json.loads(sys.argv[1])))
