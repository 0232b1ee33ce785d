import sys

import pytest

from raytrain.config import Config
from raytrain.errors import InputError
from raytrain.task import build_task, find_task


@pytest.fixture
def installed_package(tmp_path, monkeypatch):
    """What pip leaves of a package that declares a task."""
    (tmp_path / "sample_tasks.py").write_text(
        "from raytrain import Task\n\nclass Denoise(Task):\n    def build_model(self): ...\n"
    )
    metadata = tmp_path / "sample_tasks-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: sample-tasks\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[raytrain.tasks]\nsample-denoise = sample_tasks:Denoise\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("sample_tasks", None)


def test_an_installed_package_registers_a_task_that_global_model_finds(installed_package):
    config = Config.from_dict({"Global": {"model": "sample-denoise"}, "data": {"train": "a.csv", "batch_size": 1}})
    assert type(build_task(config)).__name__ == "Denoise"


def test_a_misspelt_name_suggests_the_installed_one_without_importing_it(installed_package):
    with pytest.raises(InputError, match="did you mean 'sample-denoise'"):
        find_task("sample-denoize")
    assert "sample_tasks" not in sys.modules
