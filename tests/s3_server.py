"""A real S3 server (SeaweedFS) for the tests. The fixture `s3` is a fresh, empty place on it."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from raytrain.files import Location

BUCKET, REGION = "raytrain", "us-east-1"
ACCESS_KEY, SECRET_KEY = "testkey", "testsecret"
START_SECONDS = 120
_PARTS = ("master", "volume", "filer", "s3")
# With keys and a region given, no client has a reason to ask a cloud's metadata address; the last line makes sure.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # now, so that a Ray cluster that starts earlier has it too


@dataclass(frozen=True)
class S3Server:
    endpoint: str  # host:port

    def location(self, key, *, with_keys=True):
        """With the keys in the URI, it also opens in processes that lack `ENVIRONMENT`."""
        keys = f"{ACCESS_KEY}:{SECRET_KEY}@" if with_keys else ""
        return Location.of(f"s3://{keys}{BUCKET}/{key}?scheme=http&endpoint_override={self.endpoint}&region={REGION}")


def find_weed():
    beside = Path(__file__).resolve().parents[1] / ".tools" / "seaweedfs" / "bin" / "weed"
    return str(beside) if beside.exists() else shutil.which("weed")


@contextlib.contextmanager
def start_s3(folder, host="127.0.0.1"):
    """Run a server that keeps its data in `folder` and listens only on `host`, an address of this network namespace.

    The server holds back the next write until it is about 15 s old.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(host, len(names)), strict=True))
    options = ports | {
        "dir": folder,
        "ip": host,
        "ip.bind": host,
        "master.telemetry": "false",
        "master.peers": "none",  # no election to wait for
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
    }
    command = [find_weed(), f"-logdir={folder}", "server", *(f"-{name}={value}" for name, value in options.items())]
    with open(folder / "weed.log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        _wait_until_writable(process, host, ports["s3.port"], folder / "weed.log")
        yield S3Server(f"{host}:{ports['s3.port']}")
    finally:
        process.kill()
        process.wait()
        for part in _PARTS:  # it has no option to put these elsewhere
            Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


def _free_ports(host, count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


def _wait_until_writable(process, host, port, log):
    from pyarrow.fs import S3FileSystem

    deadline, problem = time.monotonic() + START_SECONDS, None
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), timeout=1).close()
            filesystem = S3FileSystem(
                access_key=ACCESS_KEY,
                secret_key=SECRET_KEY,
                region=REGION,
                scheme="http",
                endpoint_override=f"{host}:{port}",
                allow_bucket_creation=True,
            )
            filesystem.create_dir(BUCKET)
            with filesystem.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(bytes(4096))
            return
        except OSError as error:
            problem = error
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start ({problem}):\n{log.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not find_weed():
        pytest.skip("needs SeaweedFS: `weed` is neither in .tools/seaweedfs/bin nor on PATH (.ci/run installs it)")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        with start_s3(tmp_path_factory.mktemp("s3")) as server:
            yield server


@pytest.fixture
def s3(s3_server):
    """A `Location` that nothing has used; `str(s3)` is its URI."""
    return s3_server.location(f"test-{secrets.token_hex(6)}")
