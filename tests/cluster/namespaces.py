"""Machines made of Linux namespaces, each with its own network, processes and mounts. None has a route out."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.ray_cluster import wait_until

_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def why_not():
    """Why no such machine can be made here, or None."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    trial = [*_UNSHARE, "sh", "-c", "ip link add one type veth peer name two && ip link add switch type bridge"]
    done = subprocess.run(trial, capture_output=True, text=True)
    return f"namespaces cannot be made: {done.stderr.strip()}" if done.returncode else None


@dataclass
class Machine:
    address: str
    init: int  # the id of its first process, as the test sees it
    environment: dict

    def command(self, *arguments, folder="/"):
        return ["nsenter", f"--target={self.init}", "--net", "--mount", "--pid", "env", "-C", folder, *arguments]

    def run(self, *arguments, folder="/", check=True):
        with tempfile.TemporaryFile("w+") as output:  # a daemon would keep a pipe open
            options = {"env": self.environment, "stdout": output, "stderr": output, "timeout": 240}
            done = subprocess.run(self.command(*arguments, folder=folder), **options)
            output.seek(0)
            done.stdout = output.read()
        assert not (check and done.returncode), done.stdout
        return done

    def pull_the_plug(self):
        """The kernel ends all of a namespace's processes with its first."""
        os.kill(self.init, signal.SIGKILL)


@contextlib.contextmanager
def machines(count, environment, private):
    """`count` machines on one switch, which is in the first. On each, the folders `private` are its own and empty."""
    with contextlib.ExitStack() as stack:
        made = [stack.enter_context(_machine(f"10.77.0.{at + 1}", environment, private)) for at in range(count)]
        first = made[0]
        first.run("sh", "-ec", f"ip link add eth0 type bridge; {_bring_up(first)}")
        for at, machine in enumerate(made[1:]):
            cable = f"ip link add port{at} type veth peer name eth0 netns {machine.init}"
            plug = f"ip link set port{at} master eth0 up"
            subprocess.run(["nsenter", f"--target={first.init}", "--net", "sh", "-ec", f"{cable}; {plug}"], check=True)
            machine.run("sh", "-ec", _bring_up(machine))
        yield made


def _bring_up(machine):
    return f"ip address add {machine.address}/24 dev eth0; ip link set eth0 up; ip link set lo up"


@contextlib.contextmanager
def _machine(address, environment, private):
    # The shell reaps orphans, and ends the machine when the test's process does, however that ends.
    holder = subprocess.Popen(
        [*_UNSHARE, "sh", "-c", "echo up; cat; exit"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    with holder:
        holder.stdout.readline()
        init = wait_until(lambda: Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().split())[0]
        machine = Machine(address, int(init), environment)
        for folder in private:
            machine.run("mount", "-t", "tmpfs", "tmpfs", str(folder))
        yield machine
