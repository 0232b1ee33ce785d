import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from raytrain import Config, InputError, Trainer
from raytrain.display import show_nothing
from raytrain.starter import init

ROOT = Path(__file__).parents[2]


def test_the_command_that_it_prints_names_a_config_that_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *command, config = shlex.split(init("-my first's").splitlines()[-1])
    assert command == ["Next:", "raytrain", "train"] and not config.startswith("-")
    schema = Path(config).read_text().splitlines()[0].partition("$schema=")[2]
    assert (Path(config).parent / schema).is_file()
    overrides = {"cluster.workers": 0, "cluster.device": "cpu", "train.epochs": 4, "report": False}
    result = Trainer(Config.load(config, overrides), show=show_nothing).fit()
    assert result.history[-1]["valid"]["acc"] > 0.5  # guessing gives 0.25


@pytest.mark.parametrize("name", ["task.py", "config.yaml", "config.schema.json", "data"])
def test_nothing_is_overwritten_and_nothing_half_written(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"already has {name}"):
        init(tmp_path)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "mine"


def test_a_place_that_is_no_local_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for place, message in {
        tmp_path / "file": "is a file",
        tmp_path / "file/a": "cannot write",
        "s3://a/b": "local",
    }.items():
        with pytest.raises(InputError, match=message):
            init(place)


@pytest.mark.slow
@pytest.mark.ray
def test_a_wheel_installed_away_from_the_checkout_runs_from_init_to_report(tmp_path, ray_env):
    source, work, python = tmp_path / "source", tmp_path / "work", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT / "raytrain", source / "raytrain", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    work.mkdir()
    environment = {key: value for key, value in ray_env.items() if key != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    offline = ("--no-deps", "--no-index", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", "wheel", *offline, "--no-build-isolation", "-w", tmp_path, source)
    shutil.rmtree(source)
    venv.create(tmp_path / "venv", symlinks=True)
    run(sys.executable, "-m", "pip", "--python", python, "install", *offline, *tmp_path.glob("*.whl"))
    # This lends the dependencies. The .pth files among them, such as the checkout's own, are not followed.
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    assert run(python, "-c", "import raytrain; print(raytrain.__path__[0])") == str(packages / "raytrain")
    assert (packages / "raytrain/py.typed").exists()

    raytrain, folder, here = python.with_name("raytrain"), "demo/exp/sounds", ("-o", "cluster.workers=0")
    run(raytrain, "init", "demo")
    summary = run(raytrain, "train", "demo/config.yaml", "-o", "train.epochs=2")
    assert Path(summary.rpartition("weights: ")[2]).is_file()
    best = run(raytrain, "average", folder, "--search", *here)
    predicted = run(
        raytrain, "predict", folder, "--weights", best, "--data", "demo/data/valid.csv", "--out", "p", *here
    )
    labels = [json.loads(line)["label"] for line in Path(predicted).read_text().splitlines()]
    assert len(set(labels)) > 1 and set(labels) <= {"hum", "beeps", "siren", "chirps"}
    assert "<svg" in Path(run(raytrain, "report", folder)).read_text()
