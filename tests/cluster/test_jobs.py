"""`ray job submit` on a head and two nodes that share nothing but an S3 server."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from raytrain import Config, Trainer
from tests.cluster import namespaces
from tests.cluster.probes import Events
from tests.cluster.project import write_project
from tests.ray_cluster import RAY, wait_until
from tests.s3_server import ENVIRONMENT, find_weed
from tests.toy import same_bits, weights

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = str(Path(__file__).parents[2])
SERVE = """import sys, time
from tests.s3_server import start_s3
with start_s3(*sys.argv[1:]) as server:
    print(server.location("exp", with_keys=False), flush=True)
    time.sleep(3600)"""
FETCH = """import sys
from raytrain.files import Location
open(sys.argv[2], "wb").write((Location.of(sys.argv[1]) / "valid.loss.ave.pth").read_bytes())"""


@pytest.fixture
def three_machines(tmp_path, ray_env):
    """With Ray and S3 up. Only the head has tmp_path/project. Gives them, and an output on S3."""
    if reason := namespaces.why_not() or (not find_weed() and "the S3 server `weed` is not installed"):
        pytest.skip(reason)
    (tmp_path / "project").mkdir()
    with tempfile.TemporaryDirectory(prefix="rt-", dir="/tmp") as scratch:
        environment = {name: value for name, value in ray_env.items() if not name.lower().endswith("_proxy")} | {
            **ENVIRONMENT,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # `ray start` even reports that reports are off
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_JOB_STOP_WAIT_TIME_S": "60",
        }
        with namespaces.machines(3, environment, [scratch]) as (head, *nodes):
            serve = head.command(sys.executable, "-c", SERVE, str(tmp_path / "s3"), head.address, folder=ROOT)
            s3 = subprocess.Popen(serve, env=environment, stdout=subprocess.PIPE, text=True)
            start = [*RAY, "start", "--object-store-memory=200000000"]
            head.run(*start, "--head", "--num-cpus=0", f"--node-ip-address={head.address}")
            for node in nodes:
                node.run("mount", "-t", "tmpfs", "tmpfs", str(tmp_path / "project"))
                place = [f"--address={head.address}:6379", f"--node-ip-address={node.address}"]
                node.run(*start, *place, "--num-cpus=2", '--resources={"slot": 1}')
            yield head, nodes, s3.stdout.readline().strip()
        s3.communicate()


def test_a_job_outlives_a_node_and_a_stop_and_ends_with_the_unbroken_runs_weights(tmp_path, three_machines):
    head, nodes, output = three_machines
    project, flag = tmp_path / "project", tmp_path / "dawdle"
    config = write_project(project, flag, cluster={"workers": [1, 2], "resources_per_worker": {"slot": 1}})
    (project / "s3.yaml").write_text(config.read_text().replace("output: exp", f"output: '{output}'"))
    whole = Config.load(config, {"cluster.workers": 0, "output": str(tmp_path / "whole")})
    unbroken = Trainer(whole, show=Events()).fit()

    def job(verb, *arguments):
        return [*RAY, "job", verb, "--address=http://127.0.0.1:8265", *arguments]

    def submit(name, *arguments):
        return job("submit", f"--submission-id={name}", "--working-dir", ".", "--", "raytrain", "train", *arguments)

    def refusal(name, *arguments):
        done = head.run(*submit(name, *arguments), folder=str(project), check=False)
        assert (done.returncode, "exit code 2" in done.stdout, "Traceback" in done.stdout) == (1, True, False), done
        return done.stdout

    assert "would vanish" in refusal("vanishing", "config.yaml")
    assert f"does not share {project}/exp" in refusal("unshared", "config.yaml", "-o", f"output={project}/exp")
    unseen = refusal("unseen", "s3.yaml", "-o", f"data.valid={project}/valid.parquet")
    assert f"cannot see {project}/valid.parquet" in unseen

    flag.touch()
    log = tmp_path / "job.log"
    with open(log, "w") as file:
        command = head.command(*submit("broken", "s3.yaml", "-o", "checkpoint.every_steps=5"), folder=str(project))
        following = subprocess.Popen(command, env=head.environment, stdout=file, stderr=file)

    def wait_for(text):
        wait_until(lambda: text in log.read_text() or following.poll() is not None, 300)
        assert text in log.read_text(), log.read_text()

    wait_for("dawdling at step 12 as 1 of 2")
    nodes[1].pull_the_plug()
    wait_for("as 0 of 1")
    head.run(*job("stop", "broken"))
    following.wait(120)
    text = head.run(*job("logs", "broken")).stdout
    assert ("epoch 1/12" in text, text.count("was lost; retry 1 of 3"), "retry 2" in text) == (True, 1, False), text
    last_step = text.rpartition("dawdling at step ")[2].split()[0]
    assert f"saved at step {last_step}; to resume" in text

    flag.unlink()
    (project / "notes.txt").write_text("This moves the job's copy of the project to another path.")
    assert "epoch 12/12" in head.run(*submit("resumed", "s3.yaml"), folder=str(project)).stdout
    head.run(sys.executable, "-c", FETCH, output, str(tmp_path / "fetched.pth"))
    assert same_bits(weights(tmp_path / "fetched.pth"), weights(unbroken.weights))


def test_a_sweep_job_runs_its_trials_on_the_nodes_and_names_a_winner(tmp_path, three_machines):
    head, _, output = three_machines
    project = tmp_path / "project"
    config = write_project(project, tmp_path / "dawdle", cluster={"workers": 1, "resources_per_worker": {"slot": 1}})
    sweep = f"base: {config.name}\noutput: '{output}'\ntrain: {{epochs: 2}}\n"
    (project / "sweep.yaml").write_text(sweep + "sweep: {space: {train.optimizer.lr: {grid: [1e-6, 1e-2]}}}\n")
    submit = [*RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir", ".", "--"]
    log = head.run(*submit, "raytrain", "sweep", "sweep.yaml", folder=str(project)).stdout
    assert all(f"trial_00{trial}  epoch 2" in log for trial in (1, 2)), log
    assert "best: trial_002" in log
    head.run(sys.executable, "-c", FETCH, output, str(tmp_path / "fetched.pth"))
    assert weights(tmp_path / "fetched.pth")
