"""Batches from real sources: the cases from the field, and what must not depend on workers, blocks or a resume."""

import pickle
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from raytrain.config import Config
from raytrain.data.batch import layout
from raytrain.data.feed import Share, Span
from raytrain.data.index.cache import cache_folder
from raytrain.data.index.corpus import Corpus
from raytrain.data.split import load_data
from raytrain.data.storage import clips
from raytrain.errors import InputError
from raytrain.phase import TRAIN, VALID
from raytrain.task import Task


def ramps(lengths, first=0):
    """Each value tells its record and its place: 1000 * record + place + 1."""
    return [np.arange(1, length + 1, dtype=np.float32) + 1000 * at for at, length in enumerate(lengths, first)]


def table(lengths, first=0, **columns):
    ids = [f"r{at + first}" for at in range(len(lengths))]
    return pa.table({"id": ids, "speech": ramps(lengths, first), **columns})


def split_of(source, training=True, transform=None, exact=False, show=lambda event: None, **data):
    data = {"train": source, "valid": None if training else source, "batch_size": 1, **data}
    config = Config.from_dict({"task": "none", "output": "unused", "data": data, "train": {"exact": exact}})
    task = type("Mine", (Task,), {"transform": staticmethod(transform)})() if transform else None
    return load_data(config, task, cache=cache_folder(), show=show, train=training).split(TRAIN if training else VALID)


def batches(split, epoch=1, start=0, share=Share(), **more):  # noqa: B008
    blocks = split.blocks(Span(TRAIN if split.training else VALID, epoch, start, split.steps(epoch)), share, **more)
    return [batch for block in blocks for batch in block.batches()]


def rows(found, field):
    return [row for batch in found for row in batch.fields[field]]


def plain(parts):
    """The workers' shares of one step, joined, with their dtypes and padding."""
    assert [slot for part in parts for slot in part.slots] == list(range(parts[0].rows))
    assert all(part.fields == {} for part in parts if not part.slots)
    joined = {}
    for part in parts:
        for name, values in part.fields.items():
            own = values if isinstance(values, list) else [(row.dtype, row.shape, row.tobytes()) for row in values]
            joined.setdefault(name, []).extend(own)
    return parts[0].step, joined


def global_batches(split, workers=1, unit=1, **more):
    shares = [batches(split, share=Share(rank, workers, unit), **more) for rank in range(workers)]
    return [plain(parts) for parts in zip(*shares, strict=True)]


def test_a_length_of_100_gives_nine_chunks_of_20():
    found = rows(batches(split_of(table([100]), chunk={"length": 20})), "speech")
    assert sorted(row.tolist() for row in found) == [list(range(start + 1, start + 21)) for start in range(0, 90, 10)]


def test_a_source_that_is_not_found_is_named_with_its_key(tmp_path):
    with pytest.raises(InputError, match=r"^data\.valid: 'gone\.csv' not found"):
        split_of(str(tmp_path / "gone.csv"), training=False)


def test_data_smaller_than_one_batch_is_refused():
    with pytest.raises(
        InputError, match=r"smaller than one batch of 16: it gives 9 chunks; lower data.batch_size to 9"
    ):
        split_of(table([100]), batch_size=16, chunk={"length": 20})


def test_too_many_widths_for_any_batch_to_fill_are_named_as_the_cause():
    with pytest.raises(InputError, match=r"a batch has one width.*fewer widths"):
        split_of(table([300] * 30), batch_size=16, chunk={"length": "200-300"})


def test_an_exact_fit_is_a_chunk():
    found = batches(split_of(table([1000, 100]), chunk={"length": 100, "shift_ratio": 1.0, "short": "pad"}))
    assert rows(found, "speech_lengths") == [100] * 11
    assert rows(found, "utt_id").count("r1") == 1


@pytest.mark.parametrize(("short", "fate"), [("drop", "dropped"), ("pad", "padded")])
def test_a_short_record_is_dropped_or_padded_with_one_summary_line(short, fate):
    events = []
    split = split_of(table([50, 200]), chunk={"length": 100, "short": short}, show=events.append)
    found = [batch.fields for batch in batches(split) if batch.fields["utt_id"] == ["r0"]]
    assert [(*fields["speech_lengths"], *fields["speech"][0]) for fields in found] == (
        [(50, *range(1, 51), *[0] * 50)] if short == "pad" else []
    )
    size = 3 + len(found)
    assert split.summary().describe() == f"2 records, {size} chunks, {size} steps; 1 short record {fate}"
    assert not any(getattr(event, "warning", False) for event in events)


def test_unequal_paired_fields_are_named_with_their_lengths_or_skipped():
    source = table([200] * 9, clean=ramps([200] + [196] * 7 + [200]))
    with pytest.raises(InputError, match=r"(?s)'r1'.*'speech' has length 200, but 'clean' has 196.*and 2 more"):
        split_of(source, chunk={"length": 100})
    split = split_of(source, chunk={"length": 100, "short": "pad"}, bad_records="skip")
    found = batches(split)
    assert set(rows(found, "utt_id")) == {"r0", "r8"}
    assert np.array_equal(rows(found, "speech"), rows(found, "clean"))
    assert split.summary().describe() == "2 records, 6 chunks, 6 steps; 7 bad records skipped"


def test_every_chunk_carries_all_of_a_whole_field_and_the_other_columns():
    source = table([400], enrol=ramps([130]), label=[7], text=["seven"])
    found = batches(split_of(source, chunk={"length": 100, "whole": "enrol"}))
    assert [row.tolist() for row in rows(found, "enrol")] == [list(range(1, 131))] * 7
    assert [rows(found, name) for name in ("enrol_lengths", "label", "text")] == [[130] * 7, [7] * 7, ["seven"] * 7]


def test_a_chunk_of_one_has_a_hop_of_one():
    assert sorted(row[0] for row in rows(batches(split_of(table([5]), chunk={"length": 1})), "speech")) == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_twelve_batches_come_once_each_in_three_epochs_of_four_steps_across_a_restart():
    def start():
        return split_of(table([40] * 6), batch_size=2, chunk={"length": 10, "shift_ratio": 1}, epoch_steps=4)

    found = batches(start(), 1) + batches(restarted := start(), 2) + batches(restarted, 3)
    assert [batch.step for batch in found] == [0, 1, 2, 3] * 3
    assert len({row[0] for row in rows(found, "speech")}) == 24


def test_a_table_sorted_by_label_mixes_labels_and_widths_through_the_epoch(tmp_path):
    pq.write_table(table([80] * 200, label=np.arange(200) // 50), tmp_path / "sorted.parquet", row_group_size=25)
    found = batches(split_of(str(tmp_path / "sorted.parquet"), batch_size=8, chunk={"length": "10,20"}))
    for start in range(0, len(found) - 30, 30):
        assert set(rows(found[start : start + 30], "label")) == {0, 1, 2, 3}
        assert {batch.fields["speech"].shape[1] for batch in found[start : start + 30]} == {10, 20}


def test_a_block_of_a_long_recording_is_small_and_decodes_little_of_it(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.wav", np.zeros(3600 * 2000, np.int16), 2000)
    split = split_of(str(tmp_path), batch_size=4, chunk={"length": "2s", "shift_ratio": 0.1})
    assert (split.summary().hours, split.steps(1), split.step_bytes() // 1000) == (1, 17991 // 4, 64)
    frames, read_clip = [], clips.read_clip

    def counted(clip, field, first, stop, **more):
        frames.append(stop - first)
        return read_clip(clip, field, first, stop, **more)

    monkeypatch.setattr(clips, "read_clip", counted)
    block = next(split.blocks(Span(TRAIN, 1, 2000, split.steps(1)), Share(), block_bytes=2**22))
    assert 2**21 < len(pickle.dumps(block)) < 1.1 * 2**22
    assert 0 < sum(frames) < 0.05 * 3600 * 2000


@pytest.mark.parametrize("extra", [-2, 0, 1])
def test_labels_at_a_lower_rate_stay_aligned_with_their_audio(extra):
    lengths = [163, 240, 97, 26]
    source = table(lengths, labels=[np.arange(length // 8 + extra) for length in lengths])
    split = split_of(source, chunk={"length": "30-50", "shift_ratio": 0.3, "short": "pad", "hops": {"labels": 8}})
    found = [batch.fields for epoch in (1, 2, 3, 4) for batch in batches(split, epoch)]
    assert {fields["speech"].shape[1] for fields in found} == {32, 40, 48}
    for fields in found:
        width, frames = fields["speech"].shape[1], fields["labels_lengths"][0]
        assert fields["labels"].shape[1] == width // 8
        assert frames == (3 + extra if fields["utt_id"] == ["r3"] else width // 8)
        assert np.array_equal(fields["speech"][0, ::8][:frames] % 1000 - 1, 8 * fields["labels"][0, :frames])


@pytest.mark.parametrize(("hop", "samples", "frames"), [(220.5, 441, 2), (533.3333, 1600, 3)])
def test_labels_at_a_fractional_hop_never_drift(hop, samples, frames):
    lengths = [samples * 300 + 7, samples * 2 + 300]
    speech, labels = ([np.arange(n * scale // samples) for n in lengths] for scale in (samples, frames))
    chunk = {"length": 5 * samples, "shift_ratio": 0.7, "short": "pad", "hops": {"labels": hop}}
    found = batches(split_of(pa.table({"speech": speech, "labels": labels}), chunk=chunk))
    assert len(found) > 90
    for fields in (batch.fields for batch in found):
        first, count = fields["speech"][0, 0] * frames / samples, fields["speech_lengths"][0] * frames // samples
        assert fields["labels"].shape == (1, 5 * frames) and fields["labels_lengths"].tolist() == [count]
        assert fields["labels"][0, :count].tolist() == (first + np.arange(count)).tolist()


def test_a_wrong_hop_is_refused_with_the_length_that_it_implies():
    with pytest.raises(InputError, match=r"'labels' has 20 \(at a hop of 4 it should have about 40\)"):
        split_of(table([160], labels=[np.arange(20)]), chunk={"length": 40, "hops": {"labels": 4}})


def test_batches_never_mix_the_values_of_group_by():
    source = table([30] * 21, room=["a", "b", None] * 7)
    found = batches(split_of(source, batch_size=3, chunk={"length": 10}, group_by="room"))
    assert all(len(set(batch.fields["room"])) == 1 for batch in found)
    assert len(set(rows(found, "room"))) == 3


def test_whole_sequences_may_have_fields_of_unequal_lengths():
    source = table([5, 9, 7], tokens=[[1, 2], [3], [4, 5, 6]])
    first, second = batches(split_of(source, training=False, batch_size=2))
    assert first.fields["speech"].tolist() == [[1, 2, 3, 4, 5, 0, 0], list(range(2001, 2008))]
    assert first.fields["tokens"].tolist() == [[1, 2, 0], [4, 5, 6]]
    assert first.fields["tokens_lengths"].tolist() == [2, 3]
    assert (second.rows, second.fields["utt_id"], second.fields["tokens"].shape) == (1, ["r1"], (1, 1))


def test_a_table_with_no_sequence_is_batched_by_rows():
    found = batches(split_of(pa.table({"x": [1.0, 2.0, 3.0, 4.0]}), batch_size=2))
    assert sorted(rows(found, "x")) == [1, 2, 3, 4]


def test_corpora_are_mixed_by_weight_with_the_fields_that_they_share():
    events = []
    large, small = table([20] * 90, text=["a"] * 90, age=[1] * 90), table([20] * 10, 90, text=["b"] * 10)
    sources = [{"path": large, "weight": 1}, {"path": small, "weight": 1}]
    found = batches(split_of(sources, batch_size=10, chunk={"length": 20}, show=events.append))
    assert rows(found, "text").count("b") == 50
    for name, speech, text in zip(*(rows(found, field) for field in ("utt_id", "speech", "text")), strict=True):
        assert (name, text) == (f"r{int(speech[0]) // 1000}", "ab"[int(speech[0]) > 90_000])
    assert "age" not in found[0].fields and "age" in events[-1].text


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (
            table([9]),
            {"chunk": {"length": 4, "whole": "speach"}},
            "data.chunk.whole: .*'speach'; did you mean 'speech'",
        ),
        (table([9]), {"chunk": {"length": 4, "hops": {"lab": 2}}}, "data.chunk.hops: .* no sequence field named 'lab'"),
        (table([9]), {"chunk": {"length": 4, "whole": "speech"}}, "no sequence field to cut"),
        (table([9], room=["a"]), {"group_by": "rom"}, "data.group_by: .*'rom'; did you mean 'room'"),
        (table([9]), {"chunk": {"length": "1s"}}, "'speech' has no sample rate"),
        (table([9]), {"chunk": {"length": 10}}, "data.train: .* longest record has a length of 9 and a chunk needs 10"),
        (table([9]), {"training": False, "valid_chunk": {"length": 10}}, "data.valid: .*data.valid_chunk.short: pad"),
        ([table([9]), table([9], clean=ramps([9]))], {}, "has the sequence field 'clean', but"),
        ([table([9], label=[1]), table([9], label=["one"])], {}, "'label' is a number in .*, but text in"),
    ],
)
def test_a_config_that_does_not_fit_the_data_is_refused(source, settings, message):
    with pytest.raises(InputError, match=message):
        split_of(source, **settings)


def test_corpora_at_different_rates_are_refused_unless_resampled(tmp_path):
    for rate in (8000, 16000):
        (tmp_path / str(rate)).mkdir()
        soundfile.write(tmp_path / str(rate) / "a.wav", np.zeros(rate), rate)
    sources = [str(tmp_path / "8000"), str(tmp_path / "16000")]
    with pytest.raises(InputError, match=r"8000 Hz in .* and 16000 Hz in .*set data.sample_rate"):
        split_of(sources)
    assert rows(batches(split_of(sources, sample_rate=8000, chunk={"length": "1s"})), "speech_lengths") == [8000] * 2


def test_validation_at_another_rate_is_refused_and_a_column_of_another_kind_is_warned_of(tmp_path):
    def load(train, valid):
        data = {"train": train, "valid": valid, "batch_size": 1}
        config, events = Config.from_dict({"task": "none", "output": "unused", "data": data}), []
        load_data(config, None, cache=cache_folder(), show=events.append)
        return [event.text for event in events if getattr(event, "warning", False)]

    for rate in (8000, 16000):
        (tmp_path / str(rate)).mkdir()
        soundfile.write(tmp_path / str(rate) / "a.wav", np.zeros(rate), rate)
    with pytest.raises(InputError, match=r"8000 Hz in .* of data.train, but at 16000 Hz in .*set data.sample_rate"):
        load(str(tmp_path / "8000"), str(tmp_path / "16000"))
    warnings = load(table([9], label=[1]), table([9], label=["one"]))
    assert warnings == ["'label' is a number in data.train, but text in data.valid"]


def noisy(chunk, rng, training):
    chunk["speech"] += rng.standard_normal(len(chunk["speech"]))
    return {**chunk, "label": int(chunk["utt_id"][1:]), "vector": rng.spawn(1)[0].random(3)}


def stretching(chunk, rng, training):
    tokens = list(range(1, int(chunk["id"][1:]) % 4 + 1))
    gain = rng.random() if rng.random() < 0.3 else 1
    return {"speech": np.resize(chunk["speech"], rng.integers(3, 30)), "tokens": tokens, "gain": gain}


def framing(chunk, rng, training):
    return {"frames": chunk["speech"][: len(chunk["speech"]) // 4 * 4].reshape(-1, 4), "tags": chunk["tags"]}


LENGTHS = [7 + at * 13 % 50 for at in range(29)]
MIXED = table(LENGTHS, enrol=ramps(LENGTHS[::-1]), tags=[["x"] * (at % 5 == 0) for at in range(29)])
CHUNK = {"length": "12,20", "short": "pad", "whole": "enrol"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [None, noisy, stretching, framing])
@pytest.mark.parametrize("chunk", [CHUNK, None])
@pytest.mark.parametrize("training", [True, False])
def test_global_batches_do_not_depend_on_workers_blocks_or_a_resume(training, chunk, transform):
    split = split_of(MIXED, training, transform, batch_size=8, chunk=chunk)
    alone = global_batches(split, epoch=2)
    assert len(alone) == split.steps(2) > 2
    assert global_batches(split, 3, epoch=2, block_bytes=1000) == alone
    assert global_batches(split, 5, unit=3, epoch=2, start=2) == alone[2:]
    assert (global_batches(split, epoch=3) == alone) != training


def test_a_transform_that_changes_nothing_gives_the_batches_of_no_transform():
    same, none = (split_of(MIXED, True, each, batch_size=2, chunk=CHUNK) for each in (lambda chunk, *_: chunk, None))
    assert global_batches(same) == global_batches(none)


def test_a_transform_sees_a_chunk_without_padding_and_what_it_returns_is_collated():
    import torch

    def transform(chunk, rng, training):
        assert training is False and chunk.keys() == {"id", "utt_id", "speech", "text"}
        size = len(chunk["speech"])
        made = {"size": size, "half": size / 2, "word": chunk["text"].upper(), "pairs": torch.ones(size // 2, 2)}
        return {"speech": chunk["speech"].astype(np.float64) + 1, **made}

    source = table([3, 4], text=["a", "b"])
    (batch,) = batches(split_of(source, False, transform, batch_size=2, chunk={"length": 5, "short": "pad"}))
    fields = {name: (each.dtype, each.tolist()) if type(each) is not list else each for name, each in batch[3].items()}
    assert fields == {
        "speech": (np.float32, [[2, 3, 4, 0, 0], [1002, 1003, 1004, 1005, 0]]),
        "speech_lengths": (np.int64, [3, 4]),
        "size": (np.int64, [3, 4]),
        "half": (np.float32, [1.5, 2]),
        "word": ["A", "B"],
        "pairs": (np.float32, [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]),
        "pairs_lengths": (np.int64, [1, 2]),
        "utt_id": ["r0", "r1"],
    }


@pytest.mark.parametrize("transform", [noisy, framing])
@pytest.mark.parametrize(("chunk", "extra"), [({"length": "12,20"}, 0), (None, 1)])
def test_a_worker_transforms_little_beyond_its_own_chunks_where_lengths_follow_the_input(transform, chunk, extra):
    calls, source = [], table(LENGTHS * 4, tags=["x"] * 116)
    split = split_of(source, True, lambda *given: calls.append(1) or transform(*given), batch_size=16, chunk=chunk)
    assert len(batches(split, share=Share(1, 8))) * (2 + extra) + 32 >= len(calls) > 32


def test_a_rare_change_of_length_is_reported_and_has_a_cure():
    def split(**settings):
        def transform(chunk, rng, training):
            return {"speech": np.tile(chunk["speech"], 2 if chunk["id"] == "r20" else 1)}

        return split_of(table([4] * 24), False, transform, batch_size=8, micro_batch_size=4, **settings)

    with pytest.warns(UserWarning, match="set data.varying_lengths: true"):
        global_batches(split(), 2)
    with pytest.raises(InputError, match=r"set data\.varying_lengths: true"):
        global_batches(split(exact=True), 2)
    assert global_batches(split(varying_lengths=True), 2) == global_batches(split())


def test_an_error_in_a_transform_names_the_record_and_keeps_its_traceback():
    def my_transform(chunk, rng, training):
        return {"ratio": 1 / (int(chunk["id"][1:]) - 2)}

    with pytest.raises(ZeroDivisionError) as caught:
        batches(split_of(table([10] * 4), True, my_transform, chunk={"length": 10}))
    text = "".join(traceback.format_exception(caught.value))
    assert "in my_transform" in text and "(id 'r2'), chunk 0:10" in text


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda first: None, "'r0'.*transform returned None; return the chunk"),
        (lambda first: {"a": 1} if first else {}, "returned 'a' for .*'r0'.*, but not for .*'r1'"),
        (lambda first: {"a": np.ones((2, 3 if first else 4))}, r"shape \(2, 3\) for .*'r0'.*shape \(2, 4\) for .*'r1'"),
        (lambda first: {"a": 1 if first else None}, "as int for .* as None for"),
        (lambda first: {"a": 1 if first else []}, "as int for .* as an array"),
    ],
)
def test_results_that_cannot_share_a_batch_are_refused(result, message):
    with pytest.raises(InputError, match=message):
        batches(split_of(table([4, 4]), False, lambda chunk, *_: result(chunk["id"] == "r0"), batch_size=2))


@pytest.mark.parametrize("share", [Share(), Share(1, 2)])
def test_a_resume_reads_no_earlier_chunk(monkeypatch, share):
    read, locate = set(), Corpus.locate
    late = batches(split_of(table([4] * 8000), batch_size=8, chunk={"length": 4}), start=990)
    monkeypatch.setattr(Corpus, "locate", lambda *given: read.update(given[2].tolist()) or locate(*given))
    batches(split_of(table([4] * 8000), True, noisy, batch_size=8, chunk={"length": 4}), start=990, share=share)
    assert read and read <= {int(name[1:]) for name in rows(late, "utt_id")}


@pytest.mark.parametrize("transform", [None, noisy])
def test_a_block_moves_as_a_few_buffers_and_its_batches_are_writable_and_apart(transform):
    split = split_of(table([100] * 20), True, transform, batch_size=4, chunk={"length": 20})
    (block,) = split.blocks(Span(TRAIN, 1, 0, split.steps(1)), Share())
    buffers = []
    pickled = pickle.dumps(block, protocol=5, buffer_callback=buffers.append)
    moved = pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers])
    assert len(buffers) <= 5 < len(block) and len(pickled) < sum(buffer.raw().nbytes for buffer in buffers) / 3
    for each in (moved, block):
        for batch in each.batches():
            assert batch.fields["speech"].all()
            batch.fields["speech"][:] = 0


def test_a_split_pickles_small_and_its_copies_share_their_plans():
    split = split_of(table([4] * 8000), batch_size=8, chunk={"length": 4})
    pickled = pickle.dumps(split)
    assert len(pickled) < 4000
    assert pickle.loads(pickled).epochs is split.epochs


def test_other_row_groups_are_other_data_and_large_tables_are_read_in_bands(tmp_path, monkeypatch):
    for size in (5, 10):
        pq.write_table(table([10] * 80), tmp_path / f"{size}.parquet", row_group_size=size)
    monkeypatch.setattr(layout, "_BAND_BYTES", 1000)
    first, second = (split_of(str(tmp_path / f"{size}.parquet")) for size in (5, 10))
    assert first.fingerprint != second.fingerprint
    assert (first.epochs.catalog.bands, second.epochs.catalog.bands) == (4, 2)


def test_a_chunks_generator_never_changes():
    split = split_of(table([4]), True, lambda chunk, rng, _: {"bits": rng.bit_generator.random_raw() >> 1})
    assert rows(batches(split), "bits") == [304533192850786429]
