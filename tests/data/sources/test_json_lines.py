import json

import numpy as np
import pytest

from raytrain.data.sources import json_lines
from tests.data.corpora import column, contents, opened, refusal, write, write_clips


def manifest(path, *records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def test_nemo_offsets_and_durations_cut_the_file(tmp_path):
    a = write_clips(tmp_path, a=8030)["a"]
    path = manifest(
        tmp_path / "m.json",
        {"audio_filepath": "a.wav", "offset": 0.25, "duration": 0.5},
        {"audio_filepath": "a.wav", "duration": 0.5},
        {"audio_filepath": "a.wav", "duration": 1.0},  # the whole, rounded
        {"audio_filepath": "a.wav", "offset": 0.75},
        {"audio_filepath": "a.wav", "offset": 0.75, "duration": 0.3},
    )
    expected = [a[2000:6000], a[:4000], a, a[6000:], a[6000:]]
    assert column(opened(path), "audio_filepath") == [each.tolist() for each in expected]
    assert opened({"path": path, "rename": {"audio_filepath": "speech"}}).lengths("speech")[1] == 4000
    manifest(path, {"id": "x", "audio_filepath": "a.wav", "offset": 0.5, "duration": 9})
    assert "line 1 (id 'x'): 0.5 s to 9.5 s is not a part of 'a.wav'" in refusal(path)


@pytest.mark.parametrize("rows_per_part", [1, 100])
def test_values_of_mixed_types_and_lists_arrive_as_users_expect(tmp_path, monkeypatch, rows_per_part):
    monkeypatch.setattr(json_lines, "ROWS_PER_PART", rows_per_part)
    corpus = opened(
        manifest(
            tmp_path / "m.jsonl",
            {"ID": 7, "n": 1, "any": 1, "text": None, "tokens": [], "x": [[1, 2]], "words": [], "more": {"k": 1}},
            {"id": "08", "n": 2.5, "any": "b", "text": "t", "tokens": [4, 5], "x": [[0.5, 1]], "words": ["a", "b"]},
        )
    )
    assert contents(corpus) == {
        "id": ["7", "08"],
        "n": [1, 2.5],
        "any": ["1", "b"],
        "text": ["", "t"],
        "tokens": [[], [4, 5]],
        "x": [[[1, 2]], [[0.5, 1]]],
        "words": [[], ["a", "b"]],
        "more": [{"k": 1}, None],
    }
    assert (corpus.fields["tokens"].dtype, corpus.fields["x"].dtype) == (np.int64, np.float32)


def test_half_a_character_in_a_text_is_replaced(tmp_path):
    assert column(opened(manifest(tmp_path / "m.jsonl", {"text": "a\ud83d"})), "text") == ["a?"]


def test_one_document_of_records_reads_like_lines(tmp_path):
    records = [{"id": "a", "x": [1, 2]}, {"id": "b", "x": [3]}]
    expected = contents(opened(manifest(tmp_path / "m.jsonl", *records)))
    for document in (records, {record["id"]: {"x": record["x"]} for record in records}):
        for indent in (None, 2):
            assert contents(opened(write(tmp_path / "m.json", json.dumps(document, indent=indent)))) == expected


def test_bad_lines_are_listed_together_or_skipped(tmp_path):
    text = (
        '{"id": "a", "x": [1]}\n# a comment\n{"id": "b", "x": [1\n[1]\n{"id": "d"}\n{"id": "e", "x": [[1], 2]}\n'
        + "[" * 9999
    )
    path = write(tmp_path / "m.jsonl", text)
    message = refusal(path)
    for part in ("line 3: not valid JSON", "line 4: not a JSON object", "line 5 (id 'd'): 'x' is", "line 6", "line 7"):
        assert part in message
    corpus = opened(path, bad_records="skip")
    assert (contents(corpus), corpus.skipped) == ({"id": ["a"], "x": [[1]]}, 5)
