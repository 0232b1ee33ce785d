"""The `cluster` section."""

from typing import Annotated, Literal

from pydantic import Field

from raytrain.config.section import Count, Positive, Section


class ClusterConfig(Section):
    workers: Literal["auto"] | Count | tuple[Positive, Positive] = "auto"
    """`auto` is one per GPU, else 1. `0` trains in this process, without Ray. `[min, max]` follows the nodes."""
    device: str = "auto"
    """`auto`, `cpu`, `gpu`, or some of this machine's GPUs, such as `gpu:0,1`."""
    address: str | None = None
    """A Ray cluster. Default: that of the job or of `ray.init()`, else an embedded one."""
    max_failures: Count = 3
    """How often a lost worker, data task or node is retried."""
    stuck_seconds: Annotated[float, Field(gt=0)] = 1800.0
    """End the run, naming the worker, when one makes no progress for this long."""
