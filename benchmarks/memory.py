"""Whether the driver's and the workers' memory stays flat over a long run on 2 Ray workers."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import harness
from examples.quickstart.generate import generate
from raytrain import Config, Hook, Run, Trainer
from raytrain.display import Event, Line


def heap_mb() -> float:
    """This process's own pages, without mapped files and the object store."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1024


class Probe(Hook):
    main_only = True

    def after_epoch(self, run: Run) -> None:
        run.show(Line(f"heap {run.step} {heap_mb()}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs
    rows = []

    def note(event: Event) -> None:
        if isinstance(event, Line) and event.text.startswith("heap"):
            _, step, worker = event.text.split()
            rows.append([f"{int(step):,}", f"{heap_mb():.0f}", f"{float(worker):.0f}"])

    print(harness.machine())
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        overrides = {name: os.path.join(folder, f"{name[5:]}.parquet") for name in ("data.train", "data.valid")}
        overrides |= {"output": f"{folder}/run", "data.cache": f"{folder}/cache", "train.epochs": epochs}
        config = Config.load(harness.ROOT / "examples/quickstart/tones.yaml", overrides)
        Trainer(config, [Probe()], show=note).train()
    picked = [rows[epochs // 10 - 1], rows[epochs // 2 - 1], rows[-1]]
    print(harness.table(["step", "driver's heap, MB", "main worker's heap, MB"], picked))


if __name__ == "__main__":
    main()
