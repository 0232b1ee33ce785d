"""A file that is replaced during a run is an error that names it; a copy of the same content is not."""

import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.data.packing import pack
from raytrain.data.storage import reader
from raytrain.errors import RunError
from tests.data.corpora import column, opened, signal, write_audio


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(reader, "RETRY_SECONDS", ())


def save(path, samples):
    if path.suffix == ".npy":
        np.save(path, samples)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"feats": [samples]}), path)
    else:
        write_audio(path, samples)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.npy", "a.parquet"])
@pytest.mark.parametrize("frames", [4000, 200_000])
@pytest.mark.parametrize("change", ["longer", "zeros", "one sample"])
def test_a_replaced_file_is_an_error_that_names_it(tmp_path, name, frames, change):
    path, samples = tmp_path / name, signal(frames)
    save(path, samples)
    os.utime(path, (0, 0))
    corpus = opened(str(path))
    (field,) = corpus.fields
    assert column(corpus, field) == [samples.tolist()]
    edited = np.where(np.arange(frames) == frames * 7 // 8, np.float32(0.5), samples)
    save(path, {"longer": np.tile(samples, 2), "zeros": 0 * samples, "one sample": edited}[change])
    with pytest.raises(RunError, match=rf"cannot read \S+/{name} .*changed since the run began"):
        corpus.gather(field, [0], [0], [100], 100)


@pytest.mark.parametrize("name", ["a.wav", "a.parquet"])
@pytest.mark.parametrize("frames", [4000, 200_000])
def test_a_copy_with_other_times_is_read(tmp_path, name, frames):
    save(tmp_path / name, samples := signal(frames))
    corpus = opened(str(tmp_path / name))
    os.replace(shutil.copy(tmp_path / name, tmp_path / "copy"), tmp_path / name)
    assert column(corpus, *corpus.fields) == [samples.tolist()]


def halfway(folder, rows):
    """Some samples, their first block of `rows`, a function that reads their second, and their shard."""
    samples, width = write_audio(folder / "a.wav", signal(4000)), 2000 // rows
    starts = np.arange(0, 4000, width)
    gather = pack(folder / "a.wav", folder / "packed").locate("speech", 0 * starts, starts, 0 * starts + width)
    first = gather(slice(0, rows), width)
    (shard,) = (folder / "packed").glob("shard-*")
    time.sleep(0.02)  # the clock of a file's times ticks coarsely
    return samples, first, lambda: gather(slice(rows, None), width), shard


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("change", ["zeros", "shorter", "gone"])
def test_a_shard_is_checked_for_each_block_and_not_only_when_its_chunks_are_located(tmp_path, change, rows):
    samples, first, read_second, shard = halfway(tmp_path, rows)
    shard.unlink() if change == "gone" else shard.write_bytes(bytes(shard.stat().st_size - (change == "shorter")))
    with pytest.raises(RunError, match=rf"cannot read \S+{shard.name}"):
        read_second()
    assert first.ravel().tolist() == samples[:2000].tolist()


@pytest.mark.parametrize("rows", [1, 20])
def test_a_shard_that_is_mended_between_two_blocks_is_read_from_its_new_file(tmp_path, rows):
    samples, _, read_second, shard = halfway(tmp_path, rows)
    copy = shutil.copy(shard, tmp_path / "copy")
    shard.write_bytes(bytes(shard.stat().st_size))
    os.replace(copy, shard)
    assert read_second().ravel().tolist() == samples[2000:].tolist()


def test_a_shard_of_packed_data_that_is_overwritten_is_an_error(tmp_path):
    write_audio(tmp_path / "a.wav", signal(4000))
    corpus = pack(tmp_path / "a.wav", tmp_path / "packed")
    (shard,) = (tmp_path / "packed").glob("shard-*")
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(RunError, match=rf"{shard.name} .*changed since the run began"):
        column(corpus, "speech")
