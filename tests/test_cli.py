import json
import os
import subprocess
import sys

import pytest

from raytrain.cli import main
from raytrain.config.yaml_text import dump_yaml
from tests.toy import toy_config


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Calls the command line in a folder that holds toy.yaml. Returns the status, stdout and stderr."""
    (tmp_path / "toy.yaml").write_text(dump_yaml(toy_config(tmp_path).to_dict()))
    monkeypatch.chdir(tmp_path)

    def call(line):
        with pytest.raises(SystemExit) as exited:
            main(line.split())
        return exited.value.code, *capsys.readouterr()

    return call


def test_train_average_and_evaluate_put_results_on_stdout_and_progress_on_stderr(run, tmp_path):
    status, out, err = run("train toy.yaml -o train.epochs=2 -o checkpoint.keep=all")
    assert status == 0
    assert "valid.loss.ave_2best" in out
    assert [line[:9] for line in err.splitlines() if line.startswith("epoch")] == ["epoch 1/2", "epoch 2/2"]
    assert "3 chunks dropped" in err
    assert run("average run --by valid.acc:max --n 1,2")[1].count("valid.acc.ave_") == 2
    assert run("average run/2epoch.pth run/1epoch.pth --out mean.pth")[0] == 0
    assert json.loads(run("evaluate run --weights mean.pth")[1]) == json.loads(run("evaluate run")[1])
    assert json.loads(run("evaluate run --data train.parquet")[1]).keys() == {"loss", "acc"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train gone.yaml", "'gone.yaml' not found"),
        ("train toy.yaml -o train.epoch=3", "did you mean 'train.epochs'"),
        ("train toy.yaml -o train.optimizer.name=adamv", "did you mean"),
        ("train toy.yaml -o data.train=gone.parquet", "gone.parquet"),
        ("train toy.yaml -o data.batch_size=1000", "smaller than one batch"),
        ("train toy.yaml -o task=gone.py:Task", "'gone.py' not found"),
        ("evaluate gone", "run 'gone' not found"),
        ("evaluate .", "is not a run"),
        ("train", "CONFIG"),
        ("train tyo.yaml", "did you mean 'toy.yaml'"),
        ("check .", "toy.yaml"),
        ("train toy.yaml -o seed=1 train.epochs=3", "-o before each key=value"),
        ("train toy.yaml -o task=toy.py", "write toy.py:Class"),
    ],
)
def test_a_wrong_input_exits_2_with_a_message(run, line, message):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_a_config_may_come_through_a_pipe(run, tmp_path):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write((tmp_path / "toy.yaml").read_text())
        pipe.close()
        assert run(f"train /dev/fd/{reading} -o train.epochs=1 -o report=false")[0] == 0


def test_a_syntax_error_in_the_task_shows_only_its_own_line(run, tmp_path):
    (tmp_path / "open.py").write_text("LABELS = [\n")
    status, _, err = run("train toy.yaml -o task=open.py:Task")
    assert status == 1
    assert 'open.py", line 1' in err and "never closed" in err
    assert "Traceback" not in err


def test_a_failed_run_exits_1(run):
    status, _, err = run("train toy.yaml -o train.optimizer.lr=1e30 -o train.optimizer.weight_decay=1e3")
    assert status == 1
    assert "not finite in any" in err


def test_in_process_training_never_imports_ray_and_a_signal_exits_with_its_number(run, tmp_path):
    (tmp_path / "term.py").write_text(
        "import os, sys\n"
        "from raytrain import Hook\n"
        "class Term(Hook):\n"
        "    def after_val_epoch(self, run):\n"
        "        print('ray' in sys.modules)\n"
        "        os.kill(os.getpid(), 15)\n"
    )
    command = [sys.executable, "-m", "raytrain", "train", "toy.yaml", "-o", "hooks=[term.py:Term]"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (143, "False\n")
    assert "to resume" in done.stderr


def test_a_bug_in_the_model_shows_the_users_frames_and_exits_1(run):
    status, _, err = run("train toy.yaml -o options.hiden=3")
    assert status == 1
    assert "toy.py" in err
    assert "unexpected keyword argument 'hiden'" in err
    assert "loop.py" not in err


def test_a_run_whose_task_file_has_moved_is_evaluated_with_task(run, tmp_path):
    (tmp_path / "first.py").write_text("from tests.toy import Toy")
    assert run("train toy.yaml -o task=first.py:Toy")[0] == 0
    (tmp_path / "first.py").rename(tmp_path / "second.py")
    assert "'first.py' not found" in run("evaluate run")[2]
    assert json.loads(run("evaluate run --task second.py:Toy")[1])["acc"] > 0.9


def test_evaluating_a_run_without_an_epoch_says_to_train_it(run):
    assert run("train toy.yaml -o options.hiden=3")[0] == 1
    assert "has not finished an epoch yet" in run("evaluate run")[2]
