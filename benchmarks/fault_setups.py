"""The runs that the fault campaign takes in turn: one for each kind of plan, and for each use of several optimizers."""

import io
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from benchmarks import fault_run
from raytrain import Config
from raytrain.data.packing import pack

_WIDTH, _RATE, _TARS = 32, 8000, 5
_CHUNKS = {"batch_size": 18, "chunk": {"length": _WIDTH}}
_ADAMW = {"name": "adamw", "lr": 0.03}
_SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9, "scheduler": {"name": "exponentiallr", "gamma": 0.9}}

# What each changes. The training data is `train.parquet` unless it says otherwise.
SETUPS: dict[str, dict[str, Any]] = {
    "chunks": {"data": _CHUNKS},
    "by-length": {"data": {"batch_length": 560, "micro_batch_length": 200}},
    "balanced": {"data": _CHUNKS | {"train": [{"path": "packed"}], "balance": {"by": "label", "rows": 6}}},
    "streams": {"data": {"batch_size": 12, "micro_batch_size": 2, "chunk": {"length": _WIDTH, "order": "sequential"}}},
    "mixed": {"data": _CHUNKS | {"train": [{"path": "train.parquet", "weight": 2}, {"path": "packed", "weight": 1}]}},
    "neighbours": {"data": _CHUNKS | {"train": [{"path": "tars/*.tar", "rename": {"cls": "label"}}]}},
    "turns": {
        "task": "Adversarial",
        "data": _CHUNKS,
        "optimizers": {"critic": _SGD | {"match": ["critic"], "start_step": 7, "every": 2}, "classifier": _ADAMW},
    },
    "one-loss": {
        "data": _CHUNKS,
        "optimizers": {"head": _SGD | {"match": ["head"], "clip_norm": 0.5, "every": 3}, "frames": _ADAMW},
    },
}


def tones(name: str, records: int, rng: np.random.Generator) -> pa.Table:
    labels, lengths = np.arange(records) % 3, rng.integers(_WIDTH + 5, 4 * _WIDTH, records)
    clean = [np.sin(np.arange(length) * 0.4 * (label + 1)) for label, length in zip(labels, lengths, strict=True)]
    speech = [(tone + 0.5 * rng.standard_normal(len(tone))).astype(np.float32) for tone in clean]
    return pa.table({"id": [f"{name}{index}" for index in range(records)], "speech": speech, "label": labels})


def write_tar(path: Path, table: pa.Table) -> None:
    with tarfile.open(path, "w") as tar:
        for record in table.to_pylist():
            soundfile.write(audio := io.BytesIO(), record["speech"], _RATE, "FLOAT", format="WAV")
            for suffix, content in (("wav", audio.getvalue()), ("cls", str(record["label"]).encode())):
                member = tarfile.TarInfo(f"{record['id']}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_data(folder: Path) -> None:
    """`valid.parquet` comes last, so it shows that all is there."""
    rng = np.random.default_rng(0)
    pq.write_table(tones("train", 61, rng), folder / "train.parquet")
    pq.write_table(tones("other", 55, rng), folder / "other.parquet")
    pack(str(folder / "other.parquet"), folder / "packed")
    (folder / "tars").mkdir(exist_ok=True)
    for number in range(_TARS):  # each is a neighbourhood
        write_tar(folder / "tars" / f"{number}.tar", tones(f"tar{number}_", 12, rng))
    pq.write_table(tones("valid", 17, rng), folder / "valid.parquet")


def configure(name: str, data: Path, trial: Path, cluster: dict) -> Config:
    """The trial's folder holds its kills, and the run in `run/`."""
    setup = SETUPS[name]
    sources = setup["data"].get("train", [{"path": "train.parquet"}])
    optimizers = {"optimizers": setup["optimizers"]} if "optimizers" in setup else {"optimizer": _ADAMW}
    return Config.from_dict(
        {
            "task": f"{fault_run.__file__}:{setup.get('task', 'Tones')}",
            "options": {"kills": str(trial)},
            "output": str(trial / "run"),
            "data": {
                **setup["data"],
                "train": [source | {"path": str(data / source["path"])} for source in sources],
                "valid": str(data / "valid.parquet"),
                "cache": str(data / "cache"),
            },
            "train": {
                "epochs": 6,
                "threads": 1,
                "clip_norm": 1.0,
                "scheduler": {"name": "warmuplr", "warmup_steps": 15},
                **optimizers,
            },
            "checkpoint": {"best": ["valid.loss:min", "valid_ema.acc:max"], "nbest": [2, 3], "every_steps": 4},
            "cluster": {"device": "cpu", "max_failures": 50, **cluster},
            "hooks": [
                {"name": "ema", "decay": 0.9},
                {"name": "jsonl", "interval": 3},
                f"{fault_run.__file__}:Saboteur",
            ],
            "report": False,
        }
    )
