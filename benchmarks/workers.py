"""The digits model on 2 workers in steady state: raytrain on Ray beside torchrun with DDP and a DataLoader.

An epoch is timed from one end to the next, so it holds validation, the checkpoint and any wait at the boundary.
The first epoch is left out. The same run with `train.exact` gives that mode's cost.
"""

import argparse
import itertools
import os
import socket
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import harness
from raytrain.store.folder import RunFolder


def with_raytrain(clips: str, epochs: int, waits: list[float], *more: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"output={folder}", f"data.train.path={clips}", f"data.valid.path={clips}", "report=false"]
        overrides += [f"train.epochs={epochs}", "checkpoint={nbest: 1}", *more]
        harness.run_python(
            "-m", "raytrain", "train", "examples/digits/digits.yaml", *(f"-o{each}" for each in overrides)
        )
        events = [event for event in RunFolder(folder).read_events() if event["kind"] == "epoch"]
    waited = sum(event["data_seconds"] + event["valid_data_seconds"] for event in events[1:])
    waits.append(waited / (events[-1]["time"] - events[0]["time"]))
    return [event["time"] for event in events]


def with_torchrun(clips: str, epochs: int, readers: int) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with tempfile.TemporaryDirectory() as folder:
        script = ["-m", "benchmarks.digits_ddp", clips, f"{folder}/state.pt", str(epochs), str(readers)]
        return [float(line) for line in harness.run_python(*torchrun, *script).split()]


def link_clips(digits: Path, folder: Path, copies: int) -> None:
    """A name still begins with its digit and ends with its number."""
    for copy, file in itertools.product(range(copies), digits.glob("*.wav")):
        (folder / file.name.replace("_", f"_{copy}", 1)).symlink_to(file)


def race(clips: str, epochs: int, rounds: int, variants: bool) -> None:
    waits: list[float] = []
    contenders = {
        "torchrun": partial(with_torchrun, clips, epochs, 0),
        "raytrain": partial(with_raytrain, clips, epochs, waits),
    }
    if variants:
        contenders["torchrun, a loader process each"] = partial(with_torchrun, clips, epochs, 1)
        exact = "train.exact=true", "data.micro_batch_size=32"
        contenders["raytrain, exact"] = partial(with_raytrain, clips, epochs, [], *exact)
    runs = harness.interleave(contenders, rounds)
    means = {name: [(ends[-1] - ends[0]) / (len(ends) - 1) for ends in each] for name, each in runs.items()}
    title = f"Seconds an epoch of {len(os.listdir(clips)):,} clips, each run's mean over {epochs - 1}"
    harness.compare(title, means, against="torchrun")
    print(f"raytrain's workers waited for data {', '.join(f'{wait:.1%}' for wait in waits)} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdd", default=os.environ.get("FSDD"), help="the spoken digits' recordings folder")
    parser.add_argument("--epochs", type=int, default=12, help="at the plain size; larger sizes get 3")
    harness.add_sizes(parser, rounds=3)
    arguments = parser.parse_args()
    if not (arguments.fsdd and os.path.isdir(arguments.fsdd)):
        print("skipped: set FSDD to the spoken digits' recordings folder")
        return
    print(harness.machine())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for times in arguments.times:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
            (clips := Path(scratch, "clips")).mkdir()
            link_clips(Path(arguments.fsdd).resolve(), clips, times)
            race(str(clips), arguments.epochs if times == 1 else 3, arguments.rounds, variants=times == 1)


if __name__ == "__main__":
    main()
