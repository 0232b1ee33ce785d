"""The store on a real S3 server."""

import os
import subprocess
import sys
import threading

import pytest
import torch

from benchmarks.fault_checks import outcome
from raytrain import InputError, RunError, Trainer, average
from raytrain.display import show_nothing
from raytrain.store import atomic, lock, upload
from raytrain.store.folder import RunFolder
from raytrain.store.full_states import FullStates
from raytrain.store.going_back import go_back
from raytrain.store.repair import is_whole
from tests.kills import train_with_kills
from tests.runs import ScriptedRun
from tests.toy import toy_config

DRIVER = """
import os, sys
from raytrain.store.folder import RunFolder
with RunFolder(sys.argv[1]).lock():
    print("ready", flush=True)
    sys.stdin.read()
"""


def download(location, path):
    if location.is_dir():
        path.mkdir()
        for name in location.names():
            download(location / name, path / name)
    else:
        path.write_bytes(location.read_bytes())
    return path


def test_a_run_killed_on_s3_ends_as_an_unbroken_one_on_a_disk(s3, tmp_path):
    settings = {
        "options": {"dropout": 0.2, "batchnorm": True},
        "checkpoint.every_steps": 5,
        "train.epochs": 2,
        "train.threads": 1,
    }
    Trainer(toy_config(tmp_path, settings), show=show_nothing).fit()
    config = toy_config(tmp_path, {**settings, "output": str(s3)})
    train_with_kills(config, [12])
    Trainer(config, show=show_nothing).fit()
    assert outcome(download(s3, tmp_path / "copy")) == outcome(tmp_path / "run")


def test_retention_fall_back_averaging_and_clearing(s3):
    assert RunFolder(s3).is_empty()
    run = ScriptedRun(s3, ["valid.a/b:min"], nbest=[2]).epochs(**{"a/b": [3, 2, 1]})
    assert (run.epoch_files(), run.weight("valid.a%2Fb.best.pth")) == (["2", "3"], 3)
    run.folder.write_bytes(f"checkpoints/{run.folder.checkpoints.names()[0]}/state.pt", b"")
    run.resume()
    assert (run.epoch_files(), run.weight("valid.a%2Fb.best.pth")) == (["1", "2"], 2)
    assert run.weight(average(str(s3))[0]) == run.weight("valid.a%2Fb.ave.pth") == 1.5
    run.folder.clear()
    assert s3.names() == []


def test_a_failed_write_uploads_nothing_and_a_large_one_arrives_whole(s3):
    def fail(file):
        file.write(b"half")
        raise KeyboardInterrupt

    folder = RunFolder(s3)
    folder.write_bytes("a.gz", b"old")
    with pytest.raises(KeyboardInterrupt):
        atomic.write_atomic(s3 / "a.gz", fail)
    assert folder.read_bytes("a.gz") == b"old"
    weights = torch.arange(3_000_000)  # several parts of an upload
    folder.commit({"w": weights}, {"epoch": 1, "step": 1})
    assert torch.equal(RunFolder(s3).newest_checkpoint().load()["w"], weights)


def test_a_second_driver_is_refused_and_a_dead_ones_lease_is_free_at_once(s3):
    command = [sys.executable, "-c", DRIVER, str(s3)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"ready\n"
        with pytest.raises(InputError, match=f"process {first.pid} on"), RunFolder(s3).lock():
            pass
        assert RunFolder(s3).is_empty()
        assert b"testsecret" not in (s3 / s3.names()[0]).read_bytes()
        first.kill()
    with RunFolder(s3).lock():
        assert [f"-{os.getpid()}-" in name for name in s3.names()] == [True]
    assert s3.names() == []


def test_the_heartbeat_renews_the_lease(s3, monkeypatch):
    renewed = threading.Semaphore(0)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(lock, "write_atomic", lambda *job: (atomic.write_atomic(*job), renewed.release()))
    with RunFolder(s3).lock():
        assert all(renewed.acquire(timeout=30) for _ in range(3))
    assert s3.names() == []


def test_an_upload_that_fails_is_tried_again(s3, monkeypatch):
    send, outages = upload._send, [OSError("SLOW_DOWN")] * 2

    def unreliable(*arguments):
        if outages:
            raise outages.pop()
        send(*arguments)

    monkeypatch.setattr(upload, "_send", unreliable)
    monkeypatch.setattr(upload, "RETRY_SECONDS", (0, 0))
    RunFolder(s3).write_bytes("a", b"x")
    assert (s3 / "a").read_bytes() == b"x"
    outages += [OSError("SLOW_DOWN")] * 3
    with pytest.raises(RunError, match=r"cannot write .*SLOW_DOWN"):
        RunFolder(s3).write_bytes("a", b"y")


def test_wrong_keys_are_an_input_error(s3, tmp_path):
    output = str(s3).replace("testsecret", "wrong")
    for call in (lambda: Trainer(toy_config(tmp_path, output=output)).fit(), lambda: average(output)):
        with pytest.raises(InputError, match="cannot open"):
            call()


@pytest.mark.slow
def test_a_large_file_goes_up_in_parts_without_a_copy_in_memory(s3, tmp_path):
    code = f"""
import resource
from raytrain.files import Location
from raytrain.store import atomic, upload
upload.PART_BYTES = 5 << 20
def send(megabytes):
    atomic.write_atomic(Location.of({str(s3 / "big")!r}), lambda file: file.truncate(megabytes << 20))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
print(-send(6) + send(150))
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 50
    with (s3 / "big").open() as file:
        assert (file.size(), file.metadata()["ETag"].endswith(b'-30"')) == (150 << 20, True)
    assert not is_whole(s3 / "big")
    RunFolder(s3).save_weights("a.pth", {"w": torch.ones(2)})
    assert (is_whole(s3 / "a.pth"), is_whole(s3 / "absent.pth")) == (True, False)


def test_going_back_to_a_whole_state(s3):
    run = ScriptedRun(s3, nbest=[1]).epochs(loss=[2])
    (states := FullStates(run.folder)).keep_if_due(1, every=1)
    assert run.epochs(loss=[1]).epoch_files() == ["2"]
    go_back(run.folder, states.verified(1), show_nothing)
    run.resume()
    assert (run.epoch_files(), run.weight("valid.loss.best.pth"), len(run.history)) == (["1"], 1, 1)
    assert (run.weight("set_aside/1/2epoch.pth"), len(RunFolder(s3 / "set_aside/1").read_history())) == (2, 2)
