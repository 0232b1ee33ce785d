"""Ray Train without the processes that raytrain has no use for."""

from typing import Any

from ray.train.v2._internal.callbacks import DatasetsCallback, WorkingDirectorySetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# Workers build their own pipelines and keep the driver's folder. The cleaner works only where there is a dashboard.
UNUSED_CALLBACKS = (DatasetsCallback, WorkingDirectorySetupCallback, PlacementGroupCleanerCallback)


class LeanTrainer(DataParallelTrainer):
    """TorchTrainer's base class: TorchTrainer itself would load torch into the controller."""

    def _create_default_callbacks(self) -> list[Any]:
        return [each for each in super()._create_default_callbacks() if not isinstance(each, UNUSED_CALLBACKS)]
