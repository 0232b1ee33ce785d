"""Work other than training: the parallel map behind indexing and packing, and one call on a worker's resources."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import ray

from raytrain.cluster.budget import LARGEST_TASK_BYTES, MB, Needs, Reading, summed
from raytrain.cluster.failures import Failure, first_line
from raytrain.cluster.messages import Printed, prints_to, show_printed
from raytrain.cluster.nodes import Nodes
from raytrain.cluster.pipeline import opened, run_in_order
from raytrain.cluster.retries import Retries
from raytrain.cluster.shipping import Parcel
from raytrain.cluster.worker import worker_device

TASKS_PER_CPU = 8


def map_in_order(
    fn: Callable[[Any], Any], items: Sequence[Any], retries: Retries, cores: int | None
) -> Generator[Any, None, None]:
    nodes = Nodes.now()
    # With no CPU free a task would wait for ever, as when every CPU belongs to a trial that is indexing.
    free = int(summed(nodes.free()).get("CPU", 0))
    tasks = max(1, min(free, cores or free))
    store = summed(nodes.live.values()).get("object_store_memory", 0)
    reading = Reading(tasks, 1 if free else 0, int(min(LARGEST_TASK_BYTES, max(MB, store / (4 * tasks)))))
    # The items go in parcels of their own, which only need opening once the user's code is there.
    function = ray.put(Parcel.of(fn, "the data or the task"))
    each, done = -(-len(items) // (tasks * TASKS_PER_CPU)), 0
    while done < len(items):
        parts = (ray.cloudpickle.dumps(list(items[start : start + each])) for start in range(done, len(items), each))
        try:
            with contextlib.closing(
                run_in_order([partial(_apply, function, part) for part in parts], reading)
            ) as results:
                for result in results:
                    if isinstance(result, Failure):
                        raise result.error()
                    if isinstance(result, Printed):
                        show_printed(result)
                    else:
                        done += 1
                        yield result[0]
        except ray.exceptions.RayError as error:
            retries.log.write(str(error))
            retries.spend("a data task was lost")


def _apply(function: ray.ObjectRef, items: bytes) -> Iterator[tuple[Any]]:
    fn = opened(function)
    for item in ray.cloudpickle.loads(items):
        yield (fn(item),)


def call_on_worker(fn: Callable[[Any], Any], needs: Needs, retries: Retries) -> Any:
    others = {name: amount for name, amount in needs.worker.items() if name not in ("CPU", "GPU")}
    task = _call.options(num_cpus=needs.worker["CPU"], num_gpus=needs.worker.get("GPU", 0), resources=others)
    parcel = ray.put(Parcel.of(fn))
    while True:
        try:
            printed, result = ray.get(task.remote(parcel, needs.device))
        except ray.exceptions.RayError as error:
            retries.spend(f"the task that scores was lost ({first_line(error)})")
            continue
        for lines in printed:
            show_printed(lines)
        if isinstance(result, Failure):
            raise result.error()
        return result


@ray.remote(max_retries=0, max_calls=1)  # a process that ends gives its GPU's memory back
def _call(parcel: Parcel[Callable[[Any], Any]], device: str) -> tuple[list[Printed], Any]:
    printed: list[Printed] = []
    with prints_to(printed.append):
        try:
            return printed, parcel.open()(worker_device(device))
        except Exception as error:
            return printed, Failure.of(error, "scoring")
