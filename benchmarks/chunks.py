"""Chunks in one process: raytrain beside ESPnet's `ChunkIterFactory`, per second of processor time.

A round is one shuffled epoch, from planning to torch tensors, with the files in the page cache. Both sides run in one
process of the peers' Python, on one thread. ESPnet has no packed format, so there it gets float32 arrays in memory,
and a collate function that copies nothing: its best case. The headline figures are the largest size's, from the lowest
of several runs, each in a new process.
"""

import argparse
import itertools
import logging
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks import harness

CLIPS, CLIP_RATE = 2700, 8000
LONG_RECORDS, LONG_FRAMES = 20, 960_000
SHORTEST_ROUND = 0.25  # seconds; a quicker epoch is followed by more

Epoch = Callable[[int], Iterator[Any]]  # an epoch's number -> its batches of speech
Results = dict[str, dict[str, list[float]]]  # by title and contender, a figure for each round


def write_clips(folder: Path, digits: str | None, copies: int) -> None:
    folder.mkdir()
    if digits is None:
        rng = np.random.default_rng(0)
        for number, length in enumerate(rng.lognormal(np.log(3350), 0.3, CLIPS * copies).astype(int)):
            soundfile.write(folder / f"{number}.wav", rng.integers(-3000, 3000, length, np.int16), CLIP_RATE)
        return
    for copy, file in itertools.product(range(copies), sorted(Path(digits).glob("*.wav"))):
        shutil.copyfile(file, folder / f"{copy}_{file.name}")


def read_clips(folder: Path) -> dict[str, np.ndarray]:
    return {file.stem: soundfile.read(file, dtype="float32")[0] for file in sorted(folder.iterdir())}


def as_table(records: dict[str, np.ndarray]) -> Any:
    import pyarrow as pa

    return pa.table({"id": list(records), "speech": list(records.values())})


def raytrain_epochs(source: Any, width: int, batch_size: int, cache: Path) -> Epoch:
    from raytrain import Config
    from raytrain.data.feed import Share, Span
    from raytrain.data.split import load_data
    from raytrain.files import Location
    from raytrain.parallel.micro_batches import to_tensors
    from raytrain.phase import TRAIN

    section = {"train": source, "batch_size": batch_size, "chunk": {"length": width}}
    config = Config.from_dict({"task": "none", "output": "unused", "data": section})
    data = load_data(config, None, cache=Location.of(cache))

    def batches(epoch: int) -> Iterator[Any]:
        for batch in data.feed([Span(TRAIN, epoch, 0, data.split(TRAIN).steps(epoch))], Share()):
            yield to_tensors(batch.fields)["speech"]

    return batches


def espnet_epochs(dataset: Any, ids: list[str], width: int, batch_size: int) -> Epoch:
    import torch
    from espnet2.iterators.chunk_iter_factory import ChunkIterFactory

    def collate(samples: list[tuple[str, dict[str, np.ndarray]]]) -> Any:
        ((name, fields),) = samples
        speech = torch.from_numpy(fields["speech"])
        return [name], {"speech": speech[None], "speech_lengths": torch.tensor([len(speech)])}

    factory = ChunkIterFactory(dataset, batch_size, [[name] for name in ids], width, shuffle=True, collate_fn=collate)
    return lambda epoch: (batch["speech"] for _, batch in factory.build_iter(epoch))


def espnet_from_memory(records: dict[str, np.ndarray], width: int, batch_size: int) -> Epoch:
    dataset = {name: (name, {"speech": speech}) for name, speech in records.items()}
    return espnet_epochs(dataset, list(records), width, batch_size)


def espnet_from_files(folder: Path, width: int, batch_size: int) -> Epoch:
    from espnet2.train.dataset import ESPnetDataset

    files, scp = sorted(folder.iterdir()), folder.with_suffix(".scp")
    scp.write_text("".join(f"{file.stem} {file}\n" for file in files))
    dataset = ESPnetDataset([(str(scp), "speech", "sound")])
    return espnet_epochs(dataset, [file.stem for file in files], width, batch_size)


def bare_passes(records: dict[str, np.ndarray], width: int, batch_size: int, copy: bool) -> Epoch:
    """The limits, with no plan and no ids: each chunk is copied into a batch that is used again, or merely read."""
    chunks = [
        speech[at : at + width] for speech in records.values() for at in range(0, len(speech) - width, width // 2)
    ]
    batch = np.zeros((batch_size, width), np.float32)

    def batches(epoch: int) -> Iterator[Any]:
        order = np.random.default_rng(epoch).permutation(len(chunks)).tolist()
        for first in range(0, len(order) - batch_size + 1, batch_size):
            picked = [chunks[at] for at in order[first : first + batch_size]]
            yield np.stack(picked, out=batch) if copy else [chunk.dot(chunk) for chunk in picked]

    return batches


def race(contenders: dict[str, Epoch], rounds: int, unit: float = 1.0) -> dict[str, list[float]]:
    """Chunks per CPU-second, times `unit`."""
    numbers, sizes = itertools.count(1), []

    def rate(batches: Epoch) -> float:
        start, chunks = time.process_time(), 0
        while (spent := time.process_time() - start) < SHORTEST_ROUND:
            sizes.append(sum(len(batch) for batch in batches(next(numbers))))
            chunks += sizes[-1]
        return chunks / spent * unit

    samples = harness.interleave({name: partial(rate, batches) for name, batches in contenders.items()}, rounds)
    if max(sizes) > 1.02 * min(sizes):  # raytrain also takes an exact fit
        raise RuntimeError(f"the epochs are not the same work: they have {min(sizes)} to {max(sizes)} chunks")
    return samples


def write_data(root: Path, digits: str | None, times: int) -> None:
    from raytrain.data.packing import pack

    write_clips(root / "clips", digits, times)
    pack(str(root / "clips"), root / "packed")
    (root / "long").mkdir()
    rng = np.random.default_rng(0)
    for number in range(LONG_RECORDS * times):
        soundfile.write(root / "long" / f"{number}.wav", rng.integers(-3000, 3000, LONG_FRAMES + 99, np.int16), 16000)
    pack(str(root / "long"), root / "packed16")
    # Scaled, or pack would store 16 bits.
    floats = {name: speech * np.float32(0.9) for name, speech in read_clips(root / "long").items()}
    pack(as_table(floats), root / "packed32")


def measure(scratch: str, rounds: int) -> Results:
    import torch

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # ESPnet would spend time on a warning for each short record
    root, results = Path(scratch), {}
    clips, ours = read_clips(root / "clips"), partial(raytrain_epochs, width=1024, batch_size=64, cache=root / "cache")
    contenders = {
        "raytrain, a table in memory": ours(as_table(clips)),
        "raytrain, packed": ours(str(root / "packed")),
        "ESPnet": espnet_from_memory(clips, 1024, 64),
    }
    results[f"Chunks of 1,024 per CPU-second, {len(clips):,} clips in memory or packed"] = race(contenders, rounds)
    contenders = {"raytrain": ours(str(root / "clips")), "ESPnet": espnet_from_files(root / "clips", 1024, 64)}
    results[f"Chunks of 1,024 per CPU-second, {len(clips):,} WAV files"] = race(contenders, rounds)

    long, ours = read_clips(root / "long"), partial(raytrain_epochs, width=32000, batch_size=16, cache=root / "cache")
    contenders = {
        "raytrain, packed float32": ours(str(root / "packed32")),
        "raytrain, packed 16-bit": ours(str(root / "packed16")),
        "ESPnet": espnet_from_memory(long, 32000, 16),
        "one bare copy": bare_passes(long, 32000, 16, copy=True),
        "reading alone": bare_passes(long, 32000, 16, copy=False),
    }
    title = f"GB of chunks of 32,000 per CPU-second, {len(long):,} records of a minute"
    results[title] = race(contenders, rounds, unit=32000 * 4 / 1e9)
    return results


def show_lowest(runs: list[Results]) -> None:
    """Each contender in the run where its ratio to ESPnet was lowest."""
    for title, samples in runs[0].items():
        medians = [{name: statistics.median(rounds) for name, rounds in run[title].items()} for run in runs]
        rows = []
        for name in (name for name in samples if name != "ESPnet"):
            found = sorted((run[name] / run["ESPnet"], run[name], run["ESPnet"]) for run in medians)
            ratio, own, espnet = map(harness.number, found[0])
            rows.append([name, own, espnet, f"{ratio}x", f"{harness.number(found[-1][0])}x"])
        print(f"\nHeadline, the lowest of {len(runs)} runs: {title}")
        print(harness.table(["", "median", "ESPnet", "ratio", "in the highest run"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", nargs="?", default=os.environ.get("FSDD"), help="recordings folder (default: $FSDD)")
    harness.add_sizes(parser, rounds=5)
    parser.add_argument("--runs", type=int, default=3, help="of the largest size")
    arguments = parser.parse_args()
    digits = os.path.abspath(arguments.digits) if arguments.digits else None
    if digits and not any(Path(digits).glob("*.wav")):
        parser.error(f"there are no .wav files in {digits}")
    print(harness.machine())
    print(f"Clips: {digits}" if digits else "Clips: generated noise of the spoken digits' lengths; no folder was given")
    for times in sorted(arguments.times):
        runs = []
        with tempfile.TemporaryDirectory() as scratch:
            write_data(Path(scratch), digits, times)
            for _ in range(max(arguments.runs, 1) if times == max(arguments.times) else 1):
                runs.append(harness.call(measure, scratch, arguments.rounds, peers=True))
                for title, samples in runs[-1].items():
                    harness.compare(title, samples, against="ESPnet", higher_is_better=True)
    show_lowest(runs)


if __name__ == "__main__":
    main()
