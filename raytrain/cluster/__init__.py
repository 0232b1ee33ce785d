"""Ray Core, Data and Train. Importing this package imports none of them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from raytrain.display import Show, show_nothing

if TYPE_CHECKING:
    from raytrain.cluster.session import Cluster
    from raytrain.config import Config


def connect(config: Config, show: Show = show_nothing, *, runs: int = 1) -> AbstractContextManager[Cluster]:
    """The cluster that `config` means. Ray starts on first use, and ends with the block unless it is the caller's.

    An embedded cluster gets room for `runs` runs of `config` at once.
    """
    from raytrain.cluster.session import Cluster

    return Cluster(config, show, runs)
