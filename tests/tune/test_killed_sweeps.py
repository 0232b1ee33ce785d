"""The command itself, on an embedded cluster, killed and interrupted on its way."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raytrain.config.yaml_text import dump_yaml
from tests.ray_cluster import is_running, wait_until
from tests.sweep_tasks import LR, diary, sweep_config
from tests.toy import final_weights, fit, same_bits, weights

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]


def descendants(pid):
    import ray  # noqa: F401  (puts its own psutil on the path)

    # isort: split
    import psutil

    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def test_the_same_command_goes_on_after_a_kill_and_a_ctrl_c_and_repeats_no_epoch(tmp_path, ray_env):
    section = {"space": {LR: {"grid": [1e-2, 1e-5, 3e-2, 1e-6]}}, "scheduler": "asha", "concurrency": 1}
    config = sweep_config(tmp_path, {"sweep": section, "train.threads": 1, "report": True}, hold=["trial_003", 2])
    file, root, drivers = tmp_path / "sweep.yaml", tmp_path / "sweep", []
    file.write_text(dump_yaml(config.to_dict()))
    hold, held = tmp_path / "diary.hold", tmp_path / "diary.held"
    environment = {**ray_env, "PYTHONPATH": str(Path(__file__).parents[2])}

    def start():
        command = [sys.executable, "-m", "raytrain", "sweep", str(file)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        drivers.append(subprocess.Popen(command, env=environment, text=True, **pipes))
        return drivers[-1]

    def wait_for_hold(driver):
        wait_until(lambda: held.exists() or driver.poll() is not None, 400)
        assert held.exists(), driver.communicate()[1]
        held.unlink()

    def statuses():
        return [trial["status"] for trial in json.loads((root / "result.json").read_text())["trials"]]

    try:
        hold.touch()
        driver = start()
        wait_for_hold(driver)
        rival = start()
        assert "is locked" in rival.communicate()[1] and rival.returncode == 2
        processes = descendants(driver.pid)
        driver.kill()
        driver.communicate()
        wait_until(lambda: not any(map(is_running, processes)), 60)
        assert statuses() == ["finished", "stopped", "running"]

        driver = start()
        wait_for_hold(driver)
        driver.send_signal(signal.SIGINT)
        wait_until(lambda: list(root.glob(".tune/*.halt")), 60)
        hold.unlink()
        err = driver.communicate()[1]
        assert "run the same command again" in err and driver.returncode == 130
        assert err.count("stopping after a save") == 1 and "trial_003" in (root / "report.html").read_text()
        assert statuses()[:3] == ["finished", "stopped", "waiting"]

        driver = start()
        out, err = driver.communicate()
        assert driver.returncode == 0, err
    finally:
        for driver in drivers:
            driver.kill()

    # The last trial is stopped only if the new scheduler knows what the old one had seen.
    assert statuses() == ["finished", "stopped", "finished", "stopped"] and "best: trial_00" in out
    trained = [(int(line["trial"][-1]), line["epoch"]) for line in diary(tmp_path)]
    assert trained == [(1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (3, 2), (3, 3), (4, 1)]
    unbroken = fit(config.override({LR: 3e-2, "output": str(tmp_path / "alone"), "hooks": []}))
    assert same_bits(weights(root / "trial_003" / "latest.pth"), final_weights(unbroken))
