"""A driver's use of one cluster. Ray is imported and joined only when something needs it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self, TypeVar

from raytrain.cluster.devices import local_device
from raytrain.cluster.embedded import Embedded
from raytrain.cluster.failures import first_line
from raytrain.cluster.logs import RayLog, chatter_to
from raytrain.cluster.preflight import Sights, check_output, marker_in
from raytrain.cluster.retries import Retries
from raytrain.display import Show, show_nothing
from raytrain.errors import RunError
from raytrain.files import Location

if TYPE_CHECKING:
    import torch

    from raytrain.cluster.budget import Needs, Resources
    from raytrain.config import Config
    from raytrain.loop.job import Job

T = TypeVar("T")
U = TypeVar("U")

NEW_NODE_SECONDS = 600.0

_early: list[Embedded] = []


@contextlib.contextmanager
def started_early(config: Config) -> Iterator[None]:
    """For a command that will train `config` and has yet to load torch: let an embedded cluster start meanwhile."""
    if Cluster(config, show_nothing).embedded and config.cluster.workers != 0 and not _has_trained(config.output):
        _early.append(Embedded(config.cluster))
    try:
        yield
    finally:
        while _early:
            _early.pop().stop()


def _has_trained(output: str) -> bool:
    """A guess, and harmless where it is wrong. Such a run probably needs no Ray."""
    try:
        return json.loads((Location.of(output) / "result.json").read_bytes())["status"] in ("trained", "finished")
    except (OSError, ValueError, LookupError, TypeError):
        return False


class Cluster:
    """The caller's Ray if it has one; else `cluster.address` or the job's; else an embedded one."""

    def __init__(self, config: Config, show: Show, runs: int = 1) -> None:
        check_output(config.output)
        self._config, self._output, self._show, self._runs = config.cluster, config.output, show, runs
        self._callers = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        # RAY_ADDRESS also names the dashboard for `ray job submit`, which says nothing about where this run goes.
        inherited = os.environ.get("RAY_ADDRESS", "")
        self._address = config.cluster.address or ("" if inherited.startswith("http") else inherited) or "local"
        self._log = RayLog(config.output)
        self._stack = contextlib.ExitStack()
        self._head: Embedded | None = None
        self._cores: int | None = None
        self._joined = False

    def __enter__(self) -> Self:
        self._stack.callback(self._log.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def embedded(self) -> bool:
        return not self._callers and self._address == "local"

    @property
    def shared_cache(self) -> bool:
        """Whether other machines take part, so that the index cache must be in the run folder."""
        if self.embedded or self._config.workers == 0:
            return False
        self.join()
        from raytrain.cluster.nodes import Nodes

        return Nodes.now().spread

    def start(self) -> None:
        """Begin to start an embedded cluster, which goes on while this process imports and indexes."""
        if self.embedded and self._head is None:
            self._head = _early.pop() if _early else Embedded(self._config, self._runs)
            self._stack.callback(self._head.stop)

    def join(self) -> None:
        """Return when `ray.is_initialized()`."""
        if self._joined:
            return
        self.start()
        from raytrain.cluster import connection
        from raytrain.cluster.internals.core import notices_to

        connection.refuse_ray_client()
        enter = self._stack.enter_context
        enter(connection.environment(connection.TRAIN_SETTINGS))
        enter(chatter_to(self._log.write))
        enter(notices_to(self._log.write))
        if self._head is not None:
            head, reply = self._head, self._head.ready()
            self._stack.callback(lambda: self._log.take(head.logs()))
            enter(connection.joined_embedded(reply["address"], head.environment))
            self._cores = reply["cores"]
        elif not self._callers:
            enter(connection.joined(self._address, "cluster.address" if self._config.address else "RAY_ADDRESS"))
        self._joined = True

    def needs(self) -> Needs:
        """What one run takes of this cluster. Refuses a run that it could never hold."""
        self.join()
        from raytrain.cluster.nodes import Nodes

        nodes = Nodes.now()
        needs = nodes.needs(self._config)
        nodes.refuse_if_too_small(needs)
        return needs

    def nodes(self) -> list[Resources]:
        """The resources of each node, with those that an autoscaler may add."""
        self.join()
        from raytrain.cluster.nodes import Nodes

        return Nodes.now().at_most

    def check(self, files: Sequence[str] = ()) -> None:
        """Refuse an output that the nodes do not share, or `files` that one of them cannot see."""
        self.join()
        from raytrain.cluster.nodes import Nodes

        if (nodes := Nodes.now()).spread:
            with marker_in(self._output) as marker:
                nodes.check(Sights(marker, files))

    def map(self, fn: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        """`fn` of each item, in order, on Ray Data."""
        if not len(items):
            return
        self.check()
        from raytrain.cluster.tasks import map_in_order

        # Ray Data must have stopped before Ray does, also where the caller leaves its iterator unfinished.
        with contextlib.closing(map_in_order(fn, items, self._retries(), self._cores)) as results:
            self._stack.callback(results.close)
            yield from results

    def train(self, job: Job, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Run the job on Ray Train until it ends, or until `interrupted()` and the save that follows."""
        self.join()
        from ray.exceptions import RayError

        from raytrain.cluster.training import train

        try:
            train(job, interrupted, self._show, self._log, self._cores)
        except RayError as error:
            self._log.write(str(error))
            raise RunError(
                f"Ray itself failed ({first_line(error)}); its account is in {self._log.location}. "
                "The same command goes on from the last checkpoint"
            ) from None

    def call(self, fn: Callable[[torch.device], T]) -> T:
        """`fn` of a device like the workers': in this process if it has one, else in a task that reserves one."""
        if self.embedded or self._config.workers == 0 or self._config.device == "cpu":
            return fn(local_device(self._config))
        own = local_device(self._config.model_copy(update={"device": "auto"}))
        if own.type == "cuda" and self._config.device_kind in ("auto", "gpu"):
            return fn(own)
        self.join()
        from raytrain.cluster.nodes import Nodes, wait_for_room
        from raytrain.cluster.tasks import call_on_worker

        nodes = Nodes.now()
        needs = replace(nodes.needs(self._config), min_workers=1, max_workers=1)
        if needs.device == "cpu" or not (nodes.room(needs) or nodes.growing):
            return fn(own)
        try:
            wait_for_room(needs, NEW_NODE_SECONDS if nodes.growing else 0, self._show, lambda: False)
        except RunError:  # slow scores are better than none
            return fn(own)
        return call_on_worker(fn, needs, self._retries())

    def _retries(self) -> Retries:
        return Retries(self._config.max_failures, self._show, self._log)
