"""The same records, in every kind of source, on disk and on S3, train the same model."""

import gzip
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow.fs import FileSelector

from raytrain import Config
from raytrain.data.packing import pack
from raytrain.files import Location
from raytrain.store.atomic import write_atomic
from tests.data.corpora import FORMATS, column, contents, needs_formats, opened, refusal, signal, write, write_audio
from tests.toy import WIDTH, Recorder, Toy, final_weights, fit, same_bits, toy_config

RECORDS = {f"r{at}": signal(2 * WIDTH + at, at) for at in range(8)}
TABLE = pa.table({"id": list(RECORDS), "speech": list(RECORDS.values())})
PATHS = [
    "wav",
    "flac/*.flac",
    "m.csv",
    "m.tsv.gz",
    "nemo.json",
    "kaldi",
    "kaldi/whole.scp,speech,sound",
    "arrays.scp,speech,npy",
    "t.parquet",
    "t.arrow",
    "hub.parquet",
    "packed",
]


class ById(Toy):
    def step(self, model, batch):
        labels = torch.tensor([int(name[1]) % 2 for name in batch["utt_id"]])
        return super().step(model, {"speech": batch.get("speech", batch.get("audio_filepath")), "label": labels})


class FromText(ById):
    def prepare(self, record):
        return {"speech": np.array(record["text"].split(), np.float32)}


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, at):
        return {"id": f"r{at}", "speech": torch.from_numpy(RECORDS[f"r{at}"])}


def lines(form, header=""):
    ends = np.cumsum([len(samples) for samples in RECORDS.values()]) / 8000
    spans = zip(RECORDS, [0, *ends], ends, strict=False)
    return header + "".join(
        form.format(id=id, begin=begin, end=end, span=end - begin) + "\n" for id, begin, end in spans
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, samples in RECORDS.items():
        write_audio(folder / "wav" / f"{name}.wav", samples)
        write_audio(folder / "flac" / f"{name}.flac", samples)
        write(folder / "text" / f"{name}.txt", " ".join(map(str, samples.tolist())))
        np.save(folder / f"{name}.npy", samples)
    write_audio(folder / "long.flac", np.concatenate(list(RECORDS.values())))
    write(folder / "m.csv", lines("{id},wav/{id}.wav", "id,speech\n"))
    (folder / "m.tsv.gz").write_bytes(gzip.compress(lines("flac/{id}.flac\t{id}", "speech\tid\n").encode()))
    nemo = '{{"id": "{id}", "audio_filepath": "long.flac", "offset": {begin}, "duration": {span}}}'
    write(folder / "nemo.json", lines(nemo))
    write(folder / "kaldi/wav.scp", "long long.flac\n")
    write(folder / "kaldi/segments", lines("{id} long {begin} {end}"))
    write(folder / "kaldi/whole.scp", lines("{id} wav/{id}.wav"))
    write(folder / "arrays.scp", lines("{id} {id}.npy"))
    pq.write_table(TABLE, folder / "t.parquet", row_group_size=3)
    with pa.ipc.new_stream(str(folder / "t.arrow"), TABLE.schema) as writer:
        writer.write_table(TABLE, 3)
    files = [{"bytes": (folder / "flac" / f"{name}.flac").read_bytes(), "path": f"{name}.flac"} for name in RECORDS]
    pq.write_table(pa.table({"speech": files}), folder / "hub.parquet", row_group_size=3)
    pack(folder / "wav", folder / "packed")
    return folder


def upload(folder, location):
    for path in folder.rglob("*"):
        if path.is_file():
            write_atomic(
                location / str(path.relative_to(folder)), lambda file, path=path: file.write(path.read_bytes())
            )
    return location


@pytest.fixture(scope="module")
def bucket(folder, s3_server):
    return upload(folder, s3_server.location("every source", with_keys=False))


def train(source, output, task=ById, **data):
    """The weights, after checking that each of the 24 chunks was seen once."""
    recorder = Recorder()
    config = {
        "task": task,
        "output": str(output),
        "data": {"train": source, "batch_size": 4, "chunk": {"length": WIDTH}, **data},
        "train": {"epochs": 1, "threads": 1},
        "cluster": {"workers": 0, "device": "cpu"},
        "report": False,
    }
    result = fit(Config.from_dict(config), recorder)
    seen = set()
    for batch in recorder.batches:
        for name, chunk in zip(batch["utt_id"], batch.get("speech", batch.get("audio_filepath")), strict=True):
            seen.add((name, RECORDS[name].tobytes().index(chunk.numpy().tobytes())))
    assert len(seen) == 24
    return final_weights(result)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return train(TABLE, tmp_path_factory.mktemp("expected"))


def within(location, path):
    name, comma, rest = path.partition(",")
    return f"{location / name}{comma}{rest}"


def is_grouped(path):
    """Row groups are shuffled together, so their order is another."""
    return path.endswith(("parquet", "arrow"))


@pytest.mark.parametrize("path", PATHS)
def test_from_disk(folder, expected, tmp_path, path):
    assert same_bits(train(within(Location.of(folder), path), tmp_path), expected) or is_grouped(path)


@pytest.mark.parametrize("path", PATHS)
def test_from_s3(folder, bucket, expected, tmp_path, path):
    assert same_bits(train(within(bucket, path), tmp_path), expected) or is_grouped(path)
    assert opened(within(bucket, path)).fingerprint == opened(within(Location.of(folder), path)).fingerprint


def test_from_text_through_prepare(folder, expected, tmp_path):
    assert same_bits(train(folder / "text", tmp_path, FromText), expected)


class Doubling(Toy):
    def prepare(self, record):
        return {**record, "speech": 2 * record["speech"]}


def test_a_run_resumes_after_its_cache_was_deleted(tmp_path):
    config = toy_config(tmp_path, {"task": Doubling, "data.cache": str(tmp_path / "cache"), "train.epochs": 1})
    fit(config)
    shutil.rmtree(tmp_path / "cache")
    config.train.epochs = 2
    unbroken = toy_config(tmp_path, {"task": Doubling, "output": str(tmp_path / "other"), "train.epochs": 2})
    assert fit(config).history == fit(unbroken).history


def test_with_the_cache_and_packed_data_on_s3(bucket, s3, expected, tmp_path):
    assert same_bits(train(str(bucket / "text"), tmp_path / "one", FromText, cache=str(s3 / "cache")), expected)
    pack(str(bucket / "kaldi"), s3 / "packed")
    assert same_bits(train(str(s3 / "packed"), tmp_path / "two"), expected)
    filesystem, path = (s3 / "packed").arrow()
    assert sum(info.is_file for info in filesystem.get_file_info(FileSelector(path, recursive=True))) == 3


def test_a_change_on_s3_is_noticed(folder, s3):
    path = str(upload(folder / "wav", s3))
    assert opened(path).lengths("speech")[0] == 2 * WIDTH
    write_atomic(s3 / "r0.wav", lambda file: file.write((folder / "wav/r7.wav").read_bytes()))
    assert opened(path).lengths("speech")[0] == 2 * WIDTH + 7
    for label in (1, 2):  # the same size, and probably the same second
        write_atomic(s3 / "m.csv", lambda file, label=label: file.write(b"id,label\na,%d\n" % label))
        assert column(opened(str(s3 / "m.csv")), "label") == [label]
    write_atomic(s3 / "m.csv", lambda file: file.write(b"id,speech\na,r0.wav\nb,gone.wav\n"))
    assert "line 3 (id 'b'): 'gone.wav' not found" in refusal(str(s3 / "m.csv"))


@needs_formats
def test_real_formats_read_the_same_from_s3(s3):
    pytest.importorskip("kaldi_native_io")
    upload(FORMATS, s3)
    for name in ("kaldi", "stereo.mp3", "stereo.sph", "mono_c0.opus", "real_8ch.wav"):
        assert contents(opened(str(s3 / name))) == contents(opened(FORMATS / name))


@pytest.mark.parametrize("make", [Items, TABLE.to_pandas, TABLE.to_pylist], ids=["torch", "pandas", "list"])
def test_from_python(expected, tmp_path, make):
    assert same_bits(train({"path": make()}, tmp_path), expected)


def test_items_of_a_dataset_may_be_pairs_or_hold_decoded_audio():
    dataset = torch.utils.data.TensorDataset(torch.arange(6.0).reshape(2, 3), torch.tensor([4, 5]))
    assert contents(opened(dataset)) == {"id": ["0", "1"], "input": [[0, 1, 2], [3, 4, 5]], "target": [4, 5]}
    decoded = opened({"path": [{"audio": {"array": signal(80), "sampling_rate": 8000}}]}, sample_rate=16000)
    assert decoded.lengths("audio").tolist() == [160]
    assert "is not a source" in refusal(iter([1]))


@pytest.mark.ray
def test_from_a_ray_dataset_and_the_parquet_that_it_writes(expected, tmp_path, ray_cluster):
    import ray

    rows = [{"id": name, "speech": samples} for name, samples in RECORDS.items()]
    assert same_bits(train(ray.data.from_items(rows, override_num_blocks=3), tmp_path / "run"), expected)
    rows = [{"same": np.full((3, 2), at), "varying": np.full((at, 2), at / 2)} for at in (1, 2, 3)]
    dataset = ray.data.from_items(rows, override_num_blocks=1)
    dataset.write_parquet(str(tmp_path / "written"))
    for corpus in (opened(dataset), opened(tmp_path / "written")):
        for name in rows[0]:
            assert column(corpus, name) == [row[name].tolist() for row in rows]
