import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data import parallel_map as parallel
from raytrain.data.index import measure as measuring
from raytrain.data.storage import raw, reader
from raytrain.data.storage.copy import Stored, copy_chunks, copy_rows
from raytrain.data.storage.ragged import cell_bytes
from raytrain.display import Progress
from raytrain.errors import RunError
from tests.data.corpora import column, contents, lists, opened, refusal, signal, write, write_audio, write_clips


@pytest.fixture
def manifest(tmp_path):
    write_clips(tmp_path / "set", a=100, b=200)
    return write(tmp_path / "set" / "m.csv", "id,speech,label\na,a.wav,1\nb,b.wav,2\n")


@pytest.fixture
def headers_read(monkeypatch):
    paths, read = [], measuring.read_header
    monkeypatch.setattr(measuring, "read_header", lambda path, *more: paths.append(path) or read(path, *more))
    return paths


def test_the_index_is_cached_until_a_manifest_or_a_file_changes(manifest, headers_read):
    opened(manifest)
    assert opened(manifest).lengths("speech").tolist() == [100, 200]
    assert len(headers_read) == 2
    write_clips(manifest.parent, a=150)
    assert opened(manifest).lengths("speech").tolist() == [150, 200]
    write(manifest, manifest.read_text().replace(",2", ",3"))
    assert column(opened(manifest), "label") == [1, 3]
    write_clips(manifest.parent, c=1)
    assert len(opened(manifest.parent)) == 3
    (manifest.parent / "b.wav").unlink()
    assert "'b.wav' not found" in refusal(manifest)
    assert len(opened(manifest.parent)) == 2


def test_a_damaged_cache_is_built_again(manifest, tmp_path):
    expected = contents(opened(manifest, cache=tmp_path / "cache"))
    for pattern in ("entry.json", "files-*", "index-*"):
        (path,) = (tmp_path / "cache").glob(f"*/{pattern}")
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[:10])
        assert contents(opened(manifest, cache=tmp_path / "cache")) == expected
        assert path.read_bytes() == content


def test_callers_that_come_at_once_share_one_build(manifest, headers_read):
    with ThreadPoolExecutor(4) as pool:
        assert len({corpus.index_file for corpus in pool.map(lambda _: opened(manifest), range(4))}) == 1
    assert len(headers_read) == 2


def test_the_fingerprint_follows_the_data_and_not_its_place(manifest, tmp_path):
    copy = shutil.copytree(manifest.parent, tmp_path / "copy") / "m.csv"
    os.utime(copy.parent / "a.wav", (1, 1))
    seen, text = [opened(manifest).fingerprint], copy.read_text()
    assert opened(copy).fingerprint == seen[0]
    for changed in (text.replace(",2", ",3"), text.replace("\na,", "\nz,"), "id,speech,label\nb,b.wav,2\na,a.wav,1\n"):
        seen.append(opened(write(copy, changed)).fingerprint)
    write_audio(copy.parent / "a.wav", signal(100, seed=9))
    seen.append(opened(write(copy, text)).fingerprint)
    seen += [opened(pa.table({"x": [[1.0, value]]})).fingerprint for value in (2.0, 3.0)]
    assert len(set(seen)) == len(seen)


def test_a_corpus_pickles_small_whatever_its_size():
    corpus = opened(pa.table({"x": [[n] for n in range(5000)]}))
    assert len(pickle.dumps(corpus)) < 1000
    assert pickle.loads(pickle.dumps(corpus)).gather("x", [4999], [0], [1], 1).tolist() == [[4999]]


def test_bad_records_are_listed_at_once_or_skipped_and_counted(tmp_path):
    clips = write_clips(tmp_path, a=100, cut=100, silent=0)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "cut.wav").read_bytes()[:-50])
    write(tmp_path / "empty.wav", "")
    write(tmp_path / "junk.wav", "not audio")
    rows = ["a,a.wav", "a,a.wav", *(f"{name},{name}.wav" for name in ("gone", "cut", "empty", "silent", "junk"))]
    path = write(tmp_path / "train.csv", "\n".join(["id,speech", *rows, *(f"x{n},x.wav" for n in range(9))]))
    lines = refusal(path).replace(f"{tmp_path}/", "").splitlines()
    assert lines[:5] == [
        "train.csv line 3 (id 'a'): duplicate id, first used by train.csv line 2",
        f"train.csv line 4 (id 'gone'): 'gone.wav' not found (looked in {tmp_path})",
        "train.csv line 5 (id 'cut'): 'cut.wav' is truncated: it has 150 of 200 bytes",
        "train.csv line 6 (id 'empty'): 'empty.wav' is empty",
        "train.csv line 7 (id 'silent'): 'silent.wav' is empty: it has a header and no samples",
    ]
    assert "'junk.wav' cannot be read" in lines[5]
    assert lines[10] == "and 5 more" and "data.bad_records: skip" in lines[11]
    corpus = opened(path, bad_records="skip")
    assert (column(corpus, "speech"), corpus.skipped) == ([clips["a"].tolist()], 15)
    write_clips(tmp_path, gone=5)
    assert opened(path, bad_records="skip").skipped == 14
    assert "no record is usable" in refusal({"path": path, "ids": "x"}, bad_records="skip")


def test_a_failed_read_is_retried_and_then_names_its_record(manifest, monkeypatch):
    corpus, failures, read = opened(manifest), [OSError("busy")] * 2, raw.read_range
    expected = column(corpus, "speech")

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr("raytrain.data.storage.clips.read_range", flaky)
    monkeypatch.setattr(reader, "RETRY_SECONDS", (0, 0))
    assert column(corpus, "speech") == expected
    write_clips(manifest.parent, b=10)
    with pytest.raises(RunError, match=r"m.csv line 3 \(id 'b'\): cannot read .*b.wav after 3 tries"):
        column(corpus, "speech")


def test_only_long_work_goes_to_the_parallel_map(tmp_path, monkeypatch):
    clips, sent, events = write_clips(tmp_path, a=1, b=2, c=3, d=4), [], []

    def shipping_map(function, items):
        sent.extend(items)
        return map(*pickle.loads(cloudpickle.dumps((function, items))))

    monkeypatch.setattr(measuring, "FILES_PER_JOB", 1)
    opened(tmp_path, cache=tmp_path / ".one", parallel_map=shipping_map)
    assert not sent
    monkeypatch.setattr(parallel, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(parallel, "WORTH_A_CLUSTER_SECONDS", 0)
    corpus = opened(tmp_path, cache=tmp_path / ".two", parallel_map=shipping_map, show=events.append)
    assert (len(sent), column(corpus, "speech")) == (3, lists(clips))
    assert events == [Progress("reading headers", done, 4) for done in range(1, 5)]


@pytest.fixture(scope="module")
def stored_three_ways(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ways")
    clips = list(write_clips(folder / "wav", a=1, b=40, c=7, d=90, e=33).values())
    table = pa.table({"speech": clips})
    pq.write_table(table, folder / "t.parquet", row_group_size=2)
    return clips, [opened(source) for source in (folder / "wav", folder / "t.parquet", table)]


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 1), st.integers(0, 20)), max_size=60), st.integers(0, 20))
def test_gather_gives_the_frames_asked_for_and_then_zeros(stored_three_ways, chunks, width):
    clips, corpora = stored_three_ways
    records = [record for record, _, _ in chunks]
    starts = [int(share * len(clips[record])) for record, share, _ in chunks]
    pieces = [clips[record][start:][: min(n, width)] for (record, _, n), start in zip(chunks, starts, strict=True)]
    for corpus in corpora:
        found = corpus.gather("speech", records, starts, [len(piece) for piece in pieces], width)
        assert found.flags.writeable and found.dtype == np.float32
        assert found.tolist() == [[*piece.tolist(), *[0] * (width - len(piece))] for piece in pieces]


def test_gather_never_reads_into_the_next_record(stored_three_ways):
    for corpus in stored_three_ways[1]:
        with pytest.raises(IndexError, match="does not fit"):
            corpus.gather("speech", [2], [5], [3], 3)


@pytest.mark.parametrize("width", [3, 500, 5000])
@pytest.mark.parametrize("order", [1, -1])
def test_narrow_and_wide_chunks_are_copied_alike(width, order):
    values = np.arange(20_000, dtype=np.int16).reshape(-1, 2)
    begins, out = np.arange(0, 5000, 25), np.empty((200, width, 2), np.float32)
    copy_chunks(out, np.arange(200)[::order], values, begins, np.full(200, width), 0.5)
    np.testing.assert_array_equal(out[::order], [values[begin : begin + width] / 2 for begin in begins])


@pytest.mark.parametrize("frames", [30, 100])
def test_chunks_at_the_end_of_the_values_are_copied_as_far_as_they_go(frames):
    values, begins = np.arange(frames, dtype=np.float32), np.arange(frames)
    counts, out = np.minimum(frames - begins, 40), np.empty((frames, 40), np.float32)
    copy_chunks(out, np.arange(frames), values, begins, counts)
    for row, count in enumerate(counts):
        np.testing.assert_array_equal(out[row, :count], values[row : row + count])


@pytest.mark.parametrize("width", [3, 500, 5000])
@pytest.mark.parametrize("dtypes", [("i2", "i2"), ("f4", "f4"), ("i2", "f4")])
def test_rows_come_from_their_own_sources_however_those_are_stored(width, dtypes):
    values = np.arange(24_000).reshape(2, -1, 2)
    stored = [Stored(own.astype(kind), 0.5 if kind == "i2" else 1.0) for own, kind in zip(values, dtypes, strict=True)]
    sources, begins = [stored[row % 3 == 0] for row in range(200)], np.linspace(0, 6000, 200).astype(int)
    counts, out = np.minimum(6000 - begins, width), np.empty((200, width, 2), np.float32)
    copy_rows(out, sources, begins.tolist(), counts.tolist())
    for row, source, begin, count in zip(out, sources, begins, counts, strict=True):
        np.testing.assert_array_equal(row[:count], source.values[begin : begin + count] * source.scale)


def test_a_block_is_writable_and_aligned_as_the_loop_needs_it(stored_three_ways):
    for corpus in stored_three_ways[1]:
        block = corpus.gather("speech", [2], [0], [3], 3)
        assert block.flags.writeable and block.ctypes.data % 64 == 0


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_a_cells_bytes_are_found_in_any_chunk_of_any_binary_column(kind):
    cells = [b"first", b"", b"a cell that is longer than a view's twelve bytes", b"last"]
    parts = [pa.array([b"cut off", *cells[:3]], kind)[1:], pa.array([], kind), pa.array(cells[3:], kind)]
    assert [cell_bytes(pa.chunked_array(parts), row).to_pybytes() for row in range(4)] == cells
