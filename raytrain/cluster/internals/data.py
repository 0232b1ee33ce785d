"""Ray Data: running ahead of a slow reader without ever blocking a task."""

import time
from typing import Any

from ray.data import DataContext
from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.data._internal.stats import get_or_create_stats_actor

# A task hands over all its blocks without waiting for the reader.
UNBLOCKED_TASKS = {"_generator_backpressure_num_objects": -1}
_LIMITS_KEY = "raytrain.run_ahead"


class _RunAhead(BackpressurePolicy):
    """Holds back the start of tasks, where Ray's own policies hold back their output.

    A task whose output is held back keeps its CPU, so a worker in a collective could starve the worker that it waits
    for. And meanwhile the executor's thread spins, taking the GIL from the training loop.
    """

    def can_add_input(self, op: Any) -> bool:
        state = self._topology[op]
        if not state.has_pending_bundles():
            return True
        tasks, ahead = self._data_context.get_config(_LIMITS_KEY)
        unread = state.output_queue_bytes() + op.internal_output_queue_num_bytes()
        if unread >= ahead and not op.num_active_tasks():
            time.sleep(0.05)  # with no task to wait for, nothing else paces the executor
        return unread < ahead and op.num_active_tasks() < tasks


def limit_run_ahead(context: DataContext, tasks: int, ahead: int) -> None:
    """Run `tasks` tasks at once, and start none while `ahead` bytes are unread."""
    context.op_resource_reservation_enabled = False
    context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_RunAhead])
    context.set_config(_LIMITS_KEY, (tasks, ahead))


def start_shared_actors() -> None:
    """Ray Train and Ray Data each wait seconds for an actor on first use. Start both now, side by side."""
    get_or_create_autoscaling_coordinator()
    get_or_create_stats_actor()
