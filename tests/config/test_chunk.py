import subprocess
import sys

import pytest

from raytrain.config import Config
from raytrain.errors import InputError


def data_of(**data):
    return Config.from_dict({"task": "t", "output": "o", "data": {"train": "a", "batch_size": 1, **data}}).data


@pytest.mark.parametrize(
    ("length", "widths"),
    [
        (4000, [4000]),
        ("4000", [4000]),
        (4000.0, [4000]),
        ("4000, 3000,", [3000, 4000]),
        ([5, "7-9", 5], [5, 7, 8, 9]),
        ("3000 - 4000:500", [3000, 3500, 4000]),
        ("0.5s", [4000]),
        ("250 ms,1S", [2000, 8000]),
        ("1-2s:500ms", [8000, 12000, 16000]),
    ],
)
def test_a_length_gives_its_widths(length, widths):
    assert data_of(chunk={"length": length}).chunk.widths(8000) == widths


def test_a_range_keeps_the_widths_that_hold_whole_frames():
    assert data_of(chunk={"length": "100-500", "hops": {"a": 80, "b": 32}}).chunk.widths() == [160, 320, 480]


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ({"length": 0}, "greater than 0"),
        ({"length": -5}, "cannot read '-5'"),
        ({"length": True}, "cannot read 'True'"),
        ({"length": []}, "no width is given"),
        ({"length": 0.5}, "for seconds, write 0.5s"),
        ({"length": "4000-3000"}, "smaller width first"),
        ({"length": "long"}, "write a width such as 4000"),
        ({"length": "1-2000000000"}, "more than 100,000 widths; give a range a step"),
        ({"length": 10**11}, "not between 1 and"),
        ({"length": 1000, "hops": {"labels": 160}}, "multiple of 160 samples.*960 is the nearest"),
        ({"length": 160, "hops": {"labels": 160}, "whole": "labels"}, "both whole and hops"),
    ],
)
def test_a_wrong_chunk_section_is_refused_with_its_cure(chunk, message):
    with pytest.raises(InputError, match=f"data.chunk.*{message}"):
        data_of(chunk=chunk)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"epoch_steps": 1, "epoch_records": 1}, "keep one"),
        ({"train": ["a", {"path": "b", "weight": 2}]}, "give each one a weight"),
        ({"valid": {"path": "b", "weight": 2}}, "counts every chunk once"),
        ({"valid_chunk": {"length": "9-3"}}, "smaller width first"),
    ],
)
def test_data_keys_that_disagree_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        data_of(**data)


def test_lengths_are_checked_without_numpy():
    code = (
        "import sys; from raytrain.config.chunk import ChunkConfig as C; C(length='1-9'); print('numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
