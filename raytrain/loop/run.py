"""What a hook sees of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from raytrain.loop.cursor import Cursor
from raytrain.loop.votes import agree

if TYPE_CHECKING:
    from raytrain.config import Config
    from raytrain.display import Show
    from raytrain.metrics.meter import Meter
    from raytrain.metrics.outputs import Outputs
    from raytrain.parallel.process_group import ProcessGroup
    from raytrain.phase import Phase
    from raytrain.store.folder import RunFolder
    from raytrain.store.writer import Writer
    from raytrain.task import Task

T = TypeVar("T")


@dataclass
class Run:
    """What each stage of a hook is given: one worker's view of the run."""

    config: Config
    """The run's resolved config."""
    task: Task
    """This worker's instance of the task."""
    model: torch.nn.Module
    """What `build_model` returned; never a wrapper. Under FSDP2 its parameters are DTensors."""
    optimizers: dict[str, torch.optim.Optimizer]
    """By name, in the order of their turns. That of `train.optimizer` has the empty name."""
    schedulers: dict[str, Any]
    """Each optimizer's scheduler or None, by the same names."""
    folder: RunFolder
    """The run folder."""
    writer: Writer
    """The thread that writes to the folder, in order with the checkpoints: `run.writer.submit(fn, *args)`."""
    show: Show
    """Puts a `Line` or a `Progress` on the driver's console."""
    process_group: ProcessGroup
    meter: Meter
    optimizer: torch.optim.Optimizer = field(init=False)
    """The optimizer; of several, the last."""
    scheduler: Any = field(init=False)
    """That optimizer's scheduler, or None."""
    cursor: Cursor = field(default_factory=Cursor)
    epoch_steps: int = 0
    """Steps in the training or validation that is under way; `epoch_step` of them are done."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last epoch's means over all workers, such as `train.loss`, `valid.acc` and `time.step`."""
    window: dict[str, float] = field(default_factory=dict)
    """The values that a logger was last given, unless its `reset_flag` cleared them."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """One entry for each epoch, as in `history.jsonl`."""
    batch: dict[str, Any] = field(default_factory=dict)
    """This worker's share of the current batch."""
    outputs: Outputs | None = None
    """`loss`, `stats` and `weight` of this step: in validation of this worker's whole share, and in training of its
    last micro-batch. None before the step, and where the share is empty."""
    resumed: bool = False
    """Whether the loop began from a checkpoint."""
    interrupted: bool = False
    """Whether the loop is ending early to be resumed, as after a signal."""
    exception: BaseException | None = None
    """In `on_exception`: what was raised."""
    requests: set[str] = field(default_factory=set)
    """What this worker will ask for in the next vote."""

    def __post_init__(self) -> None:
        *_, last = self.optimizers
        self.optimizer, self.scheduler = self.optimizers[last], self.schedulers[last]

    def stop(self) -> None:
        """End the run after this step. One worker's call is enough. The epoch so far is validated and saved."""
        self.requests.add("stop")

    def save(self) -> None:
        """Save a checkpoint after this step or, from a later stage, the epoch. One worker's call is enough."""
        self.requests.add("save")

    def gather(self, value: T) -> list[T]:
        """Every worker's `value`, in rank order. Every worker must call it; values are pickled."""
        agree(self.process_group, gathering=True)
        return self.process_group.gather(value)

    @property
    def phase(self) -> Phase | None:
        """The pass under way, or None between epochs.

        It has a `kind` (`train` or `valid`), a `set` and a `variant` such as `ema`; the last two may be None. Its `key`
        is `train`, `valid` or `valid_ema`.
        """
        return self.cursor.under_way

    @property
    def epoch(self) -> int:
        """The epoch under way or just ended, from 1."""
        return self.cursor.epoch

    @property
    def step(self) -> int:
        """Optimizer steps taken since the run began."""
        return self.cursor.step

    @property
    def epoch_step(self) -> int:
        """Steps done in the training or validation that is under way."""
        return self.cursor.position

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self.process_group.rank

    @property
    def world_size(self) -> int:
        """The number of workers."""
        return self.process_group.world_size

    @property
    def is_main(self) -> bool:
        """Whether this is the main worker, of rank 0."""
        return self.process_group.rank == 0

    @property
    def mesh(self) -> Any:
        """The DeviceMesh that the model is sharded over, or None if it is not."""
        return self.process_group.mesh

    @property
    def device(self) -> torch.device:
        """This worker's device."""
        return self.process_group.device
