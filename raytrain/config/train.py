"""The `train` and `checkpoint` sections, and the entries of `hooks`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from raytrain.config.criterion import CriterionText
from raytrain.config.section import Count, OneOrMany, Positive, Role, Section, matching
from raytrain.config.steps import StepRange

DEFAULT_EPOCHS = 10
MAX_OPTIMIZERS = 64
OPTIMIZER_NAME = r"[^\W\d][\w-]*"  # it becomes a part of dotted keys and of stats' names
OptimizerName = Annotated[str, matching(OPTIMIZER_NAME, "a word such as generator")]


class Named(Section):
    """A name, with any other keys passed on as arguments. A bare name stands for `{name: ...}`."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ParameterGroup(Named):
    match: Annotated[list[str], OneOrMany, Field(min_length=1)]
    """Name prefixes or globs, such as `encoder` or `*.bias`. Other keys override the optimizer's."""


class OptimizerConfig(Named):
    name: str = "adamw"
    """A class in `torch.optim`, in any letter case. Other keys are its arguments."""
    lr: Annotated[float, Field(ge=0, le=1e30)] = 1e-3
    """The learning rate."""
    groups: list[ParameterGroup] = []
    """Parameters with settings of their own. The first group that matches takes a parameter."""


class SchedulerConfig(Named):
    name: str
    """`warmuplr`, `warmup_cosine` or a class in `torch.optim.lr_scheduler`. Other keys are its arguments."""
    interval: Literal["step", "epoch"] | None = None
    """When it moves. Default: each step for warm-ups and cycles, each epoch for the others."""
    metric: CriterionText | None = None
    """The score that `ReduceLROnPlateau` watches. Default: the first of `checkpoint.best`."""


class NamedOptimizerConfig(OptimizerConfig):
    match: Annotated[list[str], OneOrMany] = []
    """Name prefixes or globs of its parameters. One optimizer may leave it out, and takes those that no other does."""
    scheduler: SchedulerConfig | None = None
    """Its learning-rate schedule. Default: one of its own like `train.scheduler`."""
    clip_norm: Annotated[float, Field(gt=0)] | None = None
    """Clip its parameters' gradient to this 2-norm, in place of `train.clip_norm`."""
    start_step: Count = 0
    """It sits out this many of the run's first steps."""
    every: Positive = 1
    """It takes part only in every such step of the run: with 5, in the fifth, the tenth and so on."""


# Of a named optimizer: which parameters it has and when it steps, as against the arguments of its class.
TURN_KEYS = NamedOptimizerConfig.model_fields.keys() - OptimizerConfig.model_fields.keys()


class InitConfig(Section):
    path: Annotated[str, Role.PATH]
    """A `.pth` or `.safetensors` file, or a Hugging Face model's folder."""
    source: str = ""
    """Take only the file's keys under this prefix."""
    target: str = ""
    """Load them under this prefix of the model."""
    exclude: Annotated[list[str], OneOrMany] = []
    """Prefixes of the file's keys to leave out."""
    ignore_mismatch: bool = False
    """Leave out keys that the model lacks or has in another shape, instead of refusing the file."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class TrainConfig(Section):
    epochs: Annotated[Positive | None, Role.FREE] = None
    """Epochs to train. Default: 10, or as many as `steps` needs."""
    steps: Annotated[Positive | None, Role.FREE] = None
    """End after this many optimizer steps, also in the middle of an epoch."""
    skip_steps: Annotated[list[StepRange], OneOrMany] = []
    """Steps whose batches are passed over, such as `1200-1300`. A resume may change those that lie ahead."""
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    """The optimizer, unless the task builds one."""
    optimizers: Annotated[dict[OptimizerName, NamedOptimizerConfig], Field(max_length=MAX_OPTIMIZERS)] = {}
    """Several optimizers by name, in place of `optimizer`. They take turns in the order written."""
    scheduler: SchedulerConfig | None = None
    """The learning-rate schedule, unless the task builds one."""
    valid_every: Positive = 1
    """Validate every this many epochs, and after the last."""
    clip_norm: Annotated[float, Field(gt=0)] | None = None
    """Clip the gradient to this 2-norm."""
    spike_factor: Annotated[Annotated[float, Field(ge=1)] | None, Role.FREE] = 6.0
    """Name the records of a step whose loss is this many spreads above that of the steps before. Null: of none."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """`bf16` and `fp16` run the forward pass under autocast; `fp16` also scales the loss."""
    compile: bool | dict[str, Any] = False
    """Compile the model; a mapping gives `torch.compile`'s arguments."""
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    """`ddp` keeps a copy of the model on each worker; `fsdp2` shards it."""
    shard: Annotated[list[str], OneOrMany] = []
    """Modules that FSDP2 gathers one at a time, by class name, name or glob. Default: each ModuleList's entries."""
    shard_group: Annotated[Positive | None, Role.FREE] = None
    """FSDP2 shards within groups of this many workers, and keeps a copy in each group. Default: all are one group."""
    meta_init: bool = False
    """Build the parameters on the meta device, and give them their values once they are sharded."""
    shard_gradients: bool = False
    """FSDP2 sums and shards the gradient after each micro-batch: less memory, more traffic. Default: once a step."""
    sync_batchnorm: bool = False
    """Take BatchNorm's statistics over all workers. Needs GPUs."""
    activation_checkpointing: Annotated[list[str], OneOrMany] = []
    """Modules whose activations are computed again in the backward pass, by class name, name or glob."""
    init: Annotated[list[InitConfig], OneOrMany] = []
    """Starting weights, loaded in order."""
    freeze: Annotated[list[str], OneOrMany] = []
    """Name prefixes of parameters that are not trained."""
    exact: bool = False
    """The same bits on any number of workers. Needs `data.micro_batch_size`."""
    peak_tflops: Annotated[Annotated[float, Field(gt=0, le=1e9)] | None, Role.FREE] = None
    """The most that one worker's device can do, in TFLOP/s, for the logs' `mfu`. Default: that of a well-known GPU."""
    threads: Annotated[Positive, Field(le=1024)] | None = None
    """Torch's threads in each worker. Default: what the run began with; 1 with `exact`."""

    @property
    def last_epoch(self) -> int | None:
        """None where only `steps` ends the run."""
        return self.epochs or (None if self.steps else DEFAULT_EPOCHS)

    @property
    def schedulers(self) -> dict[str, SchedulerConfig]:
        """Every schedule that is given, by its dotted key."""
        own = {f"train.optimizers.{name}.scheduler": each.scheduler for name, each in self.optimizers.items()}
        return {key: each for key, each in {"train.scheduler": self.scheduler, **own}.items() if each}

    def scheduler_key(self, optimizer: str) -> str:
        """The key that gives that optimizer's schedule, if any does."""
        own = f"train.optimizers.{optimizer}.scheduler"
        return own if own in self.schedulers else "train.scheduler"

    @field_validator("optimizer", "optimizers", mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("optimizers", mode="before")
    @classmethod
    def _null_entries_are_absent(cls, value: Any) -> Any:
        """So that a file or an override can drop one of a base file's."""
        return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _one_way_to_optimize(self) -> Self:
        if self.optimizers and self.optimizer != OptimizerConfig():
            raise ValueError("optimizer has no effect beside optimizers; move its keys there, or set it to null")
        return self

    @model_validator(mode="after")
    def _groups_need_shards(self) -> Self:
        if self.shard_group and self.strategy != "fsdp2":
            raise ValueError("shard_group needs strategy: fsdp2; set that, or set shard_group to null")
        return self

    @model_validator(mode="after")
    def _exact_excludes(self) -> Self:
        if self.exact and self.strategy == "fsdp2":
            raise ValueError("exact cannot be used with strategy: fsdp2, whose sums depend on the number of workers")
        if self.exact and self.sync_batchnorm:
            raise ValueError("exact cannot be used with sync_batchnorm, which depends on the number of workers")
        return self


class SearchConfig(Section):
    evaluations: Annotated[Positive, Field(le=10_000)] = 100
    """How many sets of weights the search may try for each criterion, the best epoch among them."""
    report_on: str | None = None
    """A validation set that chooses nothing. The winner is compared with the best epoch there."""
    resamples: Annotated[Positive, Field(ge=100, le=100_000)] = 1000
    """How many draws the bootstrap makes. Each calls the task's `score` twice."""
    memory_mb: Annotated[Count, Field(le=10_000_000)] = 2048
    """How much data each worker keeps between evaluations. The rest is read again each time."""


def _switched(value: Any) -> Any:
    if not isinstance(value, str | int):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        raise ValueError(f"should be true, false, or keys such as {{evaluations: 50}}, not {value!r}") from None


class CheckpointConfig(Section):
    best: Annotated[list[CriterionText], OneOrMany, Field(max_length=100)] = []
    """Criteria that rank the epochs. Default: `valid.loss:min`, or `train.loss:min` without a validation set."""
    nbest: Annotated[list[Positive], OneOrMany, Field(min_length=1, max_length=1000)] = [10]
    """How many of the best epochs each average takes."""
    search: Annotated[
        SearchConfig | None, BeforeValidator(_switched, json_schema_input_type=SearchConfig | bool | None), Role.FREE
    ] = None
    """`true`, or its keys: the run ends by searching the kept epochs for the average that scores best."""
    refresh_batchnorm: Annotated[Positive | None, Role.FREE] = None
    """Measure each average's BatchNorm statistics again, on this many training batches or else one epoch."""
    keep: Annotated[Literal["nbest", "all"], Role.FREE] = "nbest"
    """`nbest` keeps the weights of each criterion's best epochs and of the latest; `all` keeps every epoch's."""
    every_epochs: Positive = 1
    """Save weights and a checkpoint every this many epochs, and after the last. Only saved epochs are ranked."""
    every_steps: Annotated[Positive | None, Role.FREE] = None
    """Also save a checkpoint every this many steps."""
    every_seconds: Annotated[PositiveFloat | None, Role.FREE] = 600.0
    """Also save a checkpoint when this many seconds have passed since the last."""
    full_every: Annotated[Positive | None, Role.FREE] = None
    """Save every such epoch and keep its whole state, so that `raytrain train --from-epoch` can go back to it."""
    trainable_only: bool = False
    """Epochs, averages and checkpoints leave out the parameters that were never trainable, which are stored once."""


class HookConfig(Named):
    name: Annotated[str, Role.CLASS]
    """A built-in hook, `file.py:Class` or `module:Class`. Other keys are its arguments."""
    priority: int | str | None = None
    """0 to 100, or a name such as `LOW`, in place of the hook's own."""
