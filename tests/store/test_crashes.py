"""Real runs whose store is crashed, or fills up, part of the way."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import threading

import pytest

from benchmarks import harness
from benchmarks.fault_checks import check_whole, differences, outcome
from raytrain import InputError, RunError, Trainer
from raytrain.display import show_nothing
from raytrain.store.folder import RunFolder
from tests.toy import toy_config

SETTINGS = {
    "task": toy_config.__code__.co_filename + ":NoisyToy",
    "options": {"dropout": 0.2, "batchnorm": True},
    "data.batch_size": 33,
    "train.threads": 1,
    "train.scheduler": {"name": "warmuplr", "warmup_steps": 4},
    "checkpoint": {"best": ["valid.loss:min", "valid_ema.loss:min"], "nbest": [2], "every_steps": 5},
    "hooks": [{"name": "ema", "decay": 0.5}, {"name": "jsonl", "interval": 2}],
}


def fit(folder, run, **options):
    Trainer(toy_config(folder, {**SETTINGS, "output": str(run)}), **{"show": show_nothing, **options}).fit()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(folder, folder / "run")
    return folder, outcome(folder / "run")


def crash_states(run, into, work):
    """Copies of `run` before each change that `work` makes: what a kill there leaves, with no cleaning up."""
    states, busy = {}, threading.local()

    def copy():
        files = [path for path in sorted(run.rglob("*")) if not path.name.startswith(".")]
        state = tuple((path, path.lstat().st_ino, path.is_file() and path.lstat().st_size) for path in files)
        if state not in states and run.exists():
            states[state] = shutil.copytree(run, into / f"crash{len(states)}", symlinks=True)

    def after_copying(change):
        def changed(*arguments, **keywords):
            if not getattr(busy, "copying", False):
                busy.copying = True
                copy()
                busy.copying = False
            return change(*arguments, **keywords)

        return changed

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rmdir", "mkdir", "symlink", "fsync"):
            patch.setattr(os, name, after_copying(getattr(os, name)))
        work()
    return list(states.values())


def test_a_crash_at_each_write_leaves_a_whole_run_that_resumes_to_the_same_bits(unbroken, tmp_path):
    folder, expected = unbroken
    crashes = crash_states(tmp_path / "run", tmp_path, lambda: fit(folder, tmp_path / "run"))
    assert len(crashes) > 50
    for run in crashes:
        check_whole(run)
        fit(folder, run)
        assert differences(run, expected) == [], run.name


def test_a_crash_while_a_run_is_deleted_leaves_one_that_is_whole_or_refused(unbroken, tmp_path):
    folder, expected = unbroken
    old = shutil.copytree(folder / "run", tmp_path / "run", symlinks=True)
    ends = set()
    for run in crash_states(old, tmp_path, RunFolder(old).clear):
        try:
            fit(folder, run)
            ends.add(tuple(differences(run, expected)))
        except InputError as error:
            ends.add("no checkpoint to go on from" in str(error))
    assert ends == {(), True}


@pytest.mark.parametrize("writes", [3, 25, 40, 65])
def test_a_full_disk_is_a_clear_error_and_the_run_goes_on_once_there_is_room(unbroken, tmp_path, writes):
    folder, expected = unbroken
    count = itertools.count()

    def fsync(descriptor):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(RunError, match=r"cannot write .*: the disk is full"):
            fit(folder, tmp_path / "run")
    check_whole(tmp_path / "run")
    assert list(tmp_path.rglob("*.tmp")) == []
    fit(folder, tmp_path / "run")
    assert differences(tmp_path / "run", expected) == []


def test_a_truncated_checkpoint_is_warned_of_once_and_changes_nothing(unbroken, tmp_path):
    folder, expected = unbroken
    run, shown = shutil.copytree(folder / "run", tmp_path / "run", symlinks=True), []
    os.truncate(max(run.glob("checkpoints/*/state.pt")), 1000)
    fit(folder, run, show=shown.append)
    assert sum("is damaged" in getattr(event, "text", "") for event in shown) == 1
    assert differences(run, expected) == []


def test_the_comparison_notices_another_seed(unbroken, tmp_path):
    folder, expected = unbroken
    Trainer(toy_config(folder, {**SETTINGS, "output": str(tmp_path), "seed": 1}), show=show_nothing).fit()
    assert {"3epoch.pth", "valid.loss.ave.pth", "history.jsonl", "metrics.jsonl"} < set(differences(tmp_path, expected))


def test_a_short_campaign_of_real_kills_ends_with_the_same_bits(tmp_path):
    command = [sys.executable, "-m", "benchmarks.faults", "--kills", "14", "--setups", "streams", "--folder", tmp_path]
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for moment in ("step", "save", "pruning", "validation", "averaging"):
        assert f"driver, {moment}" in done.stdout
