"""Runs the benchmarks one after another, each in a process of its own: `python -m benchmarks [NAME...]`."""

import subprocess
import sys

from benchmarks.harness import ROOT

NAMES = (
    "planning",
    "by_length",
    "chunks",
    "streaming",
    "shards",
    "mixing",
    "scale",
    "step",
    "workers",
    "averaging",
    "choosing",
    "resume",
    "launch",
    "memory",
    "prediction",
    "costs",
    "large_model",
    "many_workers",
    "gpu",
)

failed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
