"""A step on one GPU in bf16, beside a bare loop whose batches are on the GPU already. Needs no Ray."""

import warnings
from functools import partial

import torch

from benchmarks import harness
from benchmarks.step import Work, bare_loop, train_with_raytrain
from raytrain import Hook, Run

SIZE = {"width": 1024, "hidden": 4096, "layers": 8, "rows": 1024, "device": "cuda", "precision": "bf16"}
STEPS = 300


class Watch(Hook):
    """Counts host synchronisations from one step's start to the next one's, with torch's own detector."""

    def __init__(self, caught: list[warnings.WarningMessage]) -> None:
        self.caught = caught
        self.counts: list[int] = []
        self.waiting = 0.0

    def before_train_iter(self, run: Run) -> None:
        self.counts.append(sum("synchroniz" in str(warning.message) for warning in self.caught))
        self.caught.clear()
        torch.cuda.set_sync_debug_mode("warn")

    def after_train_epoch(self, run: Run) -> None:
        torch.cuda.set_sync_debug_mode("default")
        self.waiting = run.metrics["time.data"] / run.metrics["time.step"]


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for compiled in (False, True):
        contenders = {"bare loop": bare_loop, "raytrain": train_with_raytrain}
        work = Work(STEPS, compile=compiled, **SIZE)
        samples = harness.interleave({name: partial(train, work) for name, train in contenders.items()}, 3)
        harness.compare(f"Microseconds a step, {'compiled' if compiled else 'eager'}", samples, against="bare loop")
    with warnings.catch_warnings(record=True, action="always") as caught:
        watch = Watch(caught)
        train_with_raytrain(Work(STEPS, **SIZE), (watch,))
    counts = watch.counts[2:]  # the first step checks its gradient on the host
    print(f"\n{sum(counts)} host synchronisations in {len(counts)} steps, of which {counts.count(0)} had none")
    print(f"the host waited for data {watch.waiting:.1%} of the time")


if __name__ == "__main__":
    main()
