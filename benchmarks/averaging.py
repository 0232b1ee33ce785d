"""Averaging ten weight files: raytrain beside ESPnet's `average_nbest_models`, in processor time and heap.

Each round is a new process, with the files in the page cache if they fit. It needs Linux, and 15 times `--megabytes`
of disk.
"""

import argparse
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import harness

EPOCHS = 10
LAYER = (1024, 1024)


def make_run(folder: Path, megabytes: int) -> int:
    """Epoch files and a history in which earlier epochs are better. Returns a model's bytes."""
    layers = max(1, round(megabytes * 1e6 / (4 * LAYER[0] * LAYER[1])))
    generator = torch.Generator().manual_seed(0)
    state = {f"layers.{index}.weight": torch.rand(LAYER, generator=generator) for index in range(layers)}
    for epoch in range(1, EPOCHS + 1):
        torch.save({key: value.add_(0.01) for key, value in state.items()}, folder / f"{epoch}epoch.pth")
    lines = [json.dumps({"epoch": epoch, "valid": {"loss": epoch}}) for epoch in range(1, EPOCHS + 1)]
    (folder / "history.jsonl").write_text("\n".join(lines))
    return sum(value.nbytes for value in state.values())


def with_raytrain(folder: str, ns: list[int]) -> dict[str, float]:
    from raytrain import average

    return measure(lambda: average(folder, by="valid.loss:min", n=ns), Path(folder))


def with_espnet(folder: str, ns: list[int]) -> dict[str, float]:
    from espnet2.main_funcs.average_nbest_models import average_nbest_models
    from espnet2.train.reporter import Reporter

    reporter = Reporter()
    for epoch in range(1, EPOCHS + 1):
        reporter.set_epoch(epoch)
        with reporter.observe("valid") as scores:
            scores.register({"loss": float(epoch)})
            scores.next()
    return measure(lambda: average_nbest_models(Path(folder), reporter, [("valid", "loss", "min")], ns), Path(folder))


def measure(work: Callable[[], object], folder: Path) -> dict[str, float]:
    """The heap is the anonymous memory beyond what the imports took; mapped files are the system's to evict."""
    if _fits_in_memory(EPOCHS * (folder / "1epoch.pth").stat().st_size):
        for path in folder.glob("*epoch.pth"):  # the system may have dropped some from its cache since the last round
            with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
                shutil.copyfileobj(file, nowhere)
    done, seen, watching = threading.Event(), [_heap()], []

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(_heap())
        watching.append(time.thread_time())

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds = harness.cpu_seconds(work)
    done.set()
    watcher.join()
    first = next(iter(torch.load(folder / "valid.loss.ave.pth", mmap=True).values()))
    for path in folder.glob("valid.*"):
        path.unlink()
    return {"cpu": seconds - watching[0], "heap": max(seen) - seen[0], "mean": first.double().mean().item()}


def _fits_in_memory(size: int) -> bool:
    return size < 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _heap() -> int:
    resident, shared = Path("/proc/self/statm").read_text().split()[1:3]
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="the size of each file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(harness.machine())
    with tempfile.TemporaryDirectory(prefix="raytrain-averaging-") as folder:
        size = make_run(Path(folder), arguments.megabytes)
        contenders = {
            "raytrain": partial(harness.call, with_raytrain, folder, [EPOCHS]),
            "raytrain, n = 3, 5 and 10": partial(harness.call, with_raytrain, folder, [3, 5, EPOCHS]),
        }
        if not harness.has_peers():
            print("ESPnet is left out: the peers are not installed")
        elif not _fits_in_memory((EPOCHS + 1) * size):
            print("ESPnet is left out: it loads every file, and they do not fit in memory")
        else:
            contenders["ESPnet"] = partial(harness.call, with_espnet, folder, [EPOCHS], peers=True)
        samples = harness.interleave(contenders, arguments.rounds)
    results = [sample["mean"] for rounds in samples.values() for sample in rounds]
    if max(results) - min(results) > 1e-6:
        raise SystemExit(f"the averages differ: {results}")
    title = f"the mean of {EPOCHS} files of {size / 1e6:.0f} MB"
    cpu = {name: [sample["cpu"] for sample in rounds] for name, rounds in samples.items()}
    heap = {name: [sample["heap"] / size for sample in rounds] for name, rounds in samples.items()}
    harness.compare(f"CPU-seconds for {title}", cpu, against="raytrain")
    harness.compare(f"Peak heap, in models, for {title}", heap, against="raytrain")


if __name__ == "__main__":
    main()
