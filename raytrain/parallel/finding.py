"""The workers find the checkpoint to go on from. They share the work of verifying it, and of fetching it.

The driver has verified one too, to repair the folder by it. But a retry starts from a later one, which it has not seen.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from raytrain.display import Show
from raytrain.parallel.process_group import ProcessGroup
from raytrain.store.atomic import scratch_folder
from raytrain.store.checkpoints import STATE, Checkpoint, Damaged
from raytrain.store.folder import RunFolder
from raytrain.store.process_id import this_machine


@contextmanager
def newest_checkpoint(folder: RunFolder, group: ProcessGroup, sharded: bool, show: Show) -> Iterator[Checkpoint | None]:
    """The newest whole checkpoint, to be loaded inside this context. All workers call this together.

    From an object store, one worker on each node fetches the files that all of that node's workers need. A disk's files
    are mapped, so there the node's cache does the same.
    """
    found: list[Checkpoint] = []
    with ExitStack() as copies:

        def verify(checkpoint: Checkpoint) -> None:
            found.append(_verified(checkpoint, group, sharded, copies))

        if group.rank == 0:
            folder.newest_checkpoint(show, lambda checkpoint: verify(group.from_main(checkpoint)))
            group.from_main(None)
        else:
            while checkpoint := group.from_main(None):
                with suppress(Damaged):
                    verify(checkpoint)
        yield found[0] if found else None
        group.any([False])  # a worker's copies go only when its neighbours have loaded them


def _verified(checkpoint: Checkpoint, group: ProcessGroup, sharded: bool, copies: ExitStack) -> Checkpoint:
    fetched = [] if checkpoint.location.is_local else [STATE] if sharded else list(checkpoint.files)
    machines = group.gather(this_machine()) if fetched else []
    fetcher = machines.index(machines[group.rank]) if fetched else 0
    into = copies.enter_context(scratch_folder()) if fetched and fetcher == group.rank else None
    # Slice i goes to worker i, which will load that very file unless the number of workers has changed.
    own = [name for name in checkpoint.files if name not in fetched and _slice(name) % group.world_size == group.rank]
    fault = None
    try:
        checkpoint.verify(own)
        if into:
            checkpoint.verify(fetched, into)
    except Damaged as damage:
        fault = str(damage)
    reports = group.gather((fault, into))
    if fault := next((theirs for theirs, _ in reports if theirs), None):
        raise Damaged(fault)
    return replace(checkpoint, copies=reports[fetcher][1])


def _slice(name: str) -> int:
    return 0 if name == STATE else int(name.partition(".")[0].rpartition("-")[2])
