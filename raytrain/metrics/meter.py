"""Running stats. They stay on the device until someone needs to read them."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from raytrain.metrics.outputs import Outputs, Scalar, scalar
from raytrain.metrics.totals import Totals
from raytrain.parallel.process_group import ProcessGroup

# Each pending value is a tensor of its own; this bounds them where nothing is logged for a long time.
MAX_PENDING = 4096

Scores = tuple[dict[str, Scalar], Scalar]  # one micro-batch's scalar stats, and their weight
Numbers = tuple[dict[str, float], float]  # the same, once they are on the host
_Step = tuple[str, Sequence[Scores], Scalar | None]  # its phase, its micro-batches, and its gradient's norm


def scores_of(outputs: Outputs) -> Scores:
    loss = outputs.loss.detach()
    values: dict[str, Scalar] = {"loss": loss if loss.is_cpu else loss.clone()}  # CUDA graphs reuse their outputs
    for name, value in outputs.stats.items():
        if name != "loss" and (number := scalar(value)) is not None:
            values[name] = number
    return values, outputs.weight


class StepWatcher(Protocol):
    """Sees each training step's own values, when the meter reads them."""

    def read(self, steps: Sequence[tuple[Sequence[Numbers], float | None]]) -> None: ...

    def sync(self) -> None: ...


class Meter:
    """Totals since the run began, over all workers. A window runs from a named mark to the last `sync`."""

    def __init__(self, team: ProcessGroup) -> None:
        self._team = team
        self._totals = Totals()
        self._marks: dict[str, Totals] = {}
        self._unsent = Totals()
        self._pending: list[_Step] = []
        self._timings: list[tuple[float, float, float]] = []
        self._work: list[tuple[float, float]] = []
        self._cut: Any = None
        self.watcher: StepWatcher | None = None

    def add_scores(self, phase: str, scores: Sequence[Scores], grad_norm: Scalar | None = None) -> None:
        """One step's scores. They are left out, and the step counted as skipped, if `grad_norm` is not finite."""
        self._pending.append((phase, scores, grad_norm))
        if len(self._pending) >= MAX_PENDING:
            self._fetch()

    def add_timing(self, rows: int, data_seconds: float, step_seconds: float) -> None:
        self._timings.append((rows, data_seconds, step_seconds))

    def add_work(self, audio_seconds: float, peak_seconds: float) -> None:
        """Of one step's global batch, on one worker. `peak_seconds` is what it would take at the devices' peak."""
        self._work.append((audio_seconds, peak_seconds))

    def add_seconds(self, name: str, seconds: float) -> None:
        if self._team.rank == 0:
            self._unsent.add(name, [seconds], [1.0])

    def sync(self) -> None:
        """Bring in what every worker has added. All workers call this at the same point."""
        self._fetch()
        self._totals = self._totals + self._team.sum(self._unsent)
        self._unsent = Totals()
        if self.watcher:
            self.watcher.sync()

    def cut(self) -> None:
        """Set aside the steps so far for `sync_to_cut`, and have the device send their values meanwhile."""
        self._cut = _as_numbers(self._pending), self._timings, self._work
        self._pending, self._timings, self._work = [], [], []

    def sync_to_cut(self) -> None:
        """`sync`, without the steps since `cut`."""
        later = self._pending, self._timings, self._work
        fetched, self._timings, self._work = self._cut
        with self._as_step_time():
            self._pending, self._cut = fetched(), None
        self.sync()
        self._pending, self._timings, self._work = later

    def mark(self, name: str) -> None:
        self._marks[name] = self._totals

    def since(self, name: str) -> Totals:
        """The window since `mark(name)`; for a name never marked, since the epoch began."""
        return self._totals - self._marks.get(name, self._marks.get("epoch", Totals()))

    def total(self, name: str) -> float:
        return self._totals.total(name)

    def state_dict(self) -> dict[str, Any]:
        marks = {name: totals.to_state() for name, totals in self._marks.items()}
        return {"totals": self._totals.to_state(), "marks": marks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = Totals.from_state(state["totals"])
        self._marks = {name: Totals.from_state(totals) for name, totals in state["marks"].items()}

    @contextmanager
    def _as_step_time(self) -> Iterator[None]:
        """The host may be many steps ahead of a GPU. Without its wait here, those steps would seem too quick."""
        began = time.perf_counter()
        yield
        if self._timings:
            rows, data_seconds, step_seconds = self._timings[-1]
            self._timings[-1] = rows, data_seconds, step_seconds + time.perf_counter() - began

    def _fetch(self) -> None:
        with self._as_step_time():
            steps = _as_numbers(self._pending)()
        if self.watcher:
            self.watcher.read([(scores, norm) for phase, scores, norm in steps if phase == "train"])
        columns: dict[tuple[str, str], tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for phase, scores, norm in steps:
            for values, weight in scores if norm is None or math.isfinite(norm) else ():
                for name, value in values.items():
                    column = columns[phase, name]
                    column[0].append(value)
                    column[1].append(weight)
        for (phase, name), column in columns.items():
            self._unsent.add(f"{phase}.{name}", *column)
        if self._team.rank == 0:  # the same on every worker, and counted once
            measured = [norm for _, _, norm in steps if norm is not None]
            finite = list(filter(math.isfinite, measured))
            self._unsent.add("grad_norm", finite, [1.0] * len(finite))
            self._unsent.add("skipped", [len(measured) - len(finite)], [1.0])
        for name, series in zip(("rows", "time.data", "time.step"), zip(*self._timings, strict=True), strict=False):
            self._unsent.add(name, [sum(series) / len(series)], [len(series) / self._team.world_size])
        for name, series in zip(("audio_seconds", "peak_seconds"), zip(*self._work, strict=True), strict=False):
            if total := sum(series):
                self._unsent.add(name, [total / len(series)], [len(series)])
        self._timings.clear()
        self._work.clear()
        self._pending.clear()


def _as_numbers(steps: list[_Step]) -> Callable[[], list[Any]]:
    """Begins one copy to the host for each dtype: stacking different ones would round some.

    The function gives `steps` with numbers for their tensors. It waits for no work that a GPU was given since.
    """
    flat: list[Any] = []
    for _, scores, norm in steps:
        for values, weight in scores:
            flat += *values.values(), weight
        flat.append(norm)
    places: dict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
    for at, value in enumerate(flat):
        if isinstance(value, torch.Tensor):
            places[value.dtype, value.device].append(at)
    stacks = [torch.stack([flat[at] for at in group]) for group in places.values()]
    copies = [stack.to("cpu", non_blocking=stack.is_cuda) for stack in stacks]
    copied = [torch.cuda.current_stream(stack.device).record_event() for stack in stacks if stack.is_cuda]

    def fetched() -> list[Any]:
        for event in copied:
            event.synchronize()
        for group, copy in zip(places.values(), copies, strict=True):
            for at, number in zip(group, copy.tolist(), strict=True):
                flat[at] = number
        numbers = iter(flat)
        return [
            (phase, [(dict(zip(values, numbers, strict=False)), next(numbers)) for values, _ in scores], next(numbers))
            for phase, scores, _ in steps
        ]

    return fetched
