import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.storage import short_rows
from raytrain.data.storage.copy import Stored
from raytrain.data.storage.short_rows import ShortRows


def sources_of(*dtypes, frames=(50, 90, 70), shape=()):
    values = [np.arange(size * np.prod(shape, dtype=int)).reshape(size, *shape) + 100 * size for size in frames]
    return [Stored(own.astype(kind), 0.5 if kind == "i2" else 1.0) for own, kind in zip(values, dtypes, strict=True)]


@given(st.sampled_from(["i2", "f4"]), st.sampled_from([(), (3,)]), st.integers(7, 50), st.integers(0, 99), st.data())
def test_any_part_of_the_rows_comes_from_their_own_sources_up_to_their_ends(dtype, shape, width, seed, data):
    sources, rng = sources_of(dtype, dtype, dtype, shape=shape), np.random.default_rng(seed)
    which = rng.integers(3, size=40)
    frames = np.array([len(source.values) for source in sources])[which]
    begins = rng.integers(frames + 1)
    counts = np.minimum(frames - begins, rng.integers(width // 2, width + 1, 40))
    rows = ShortRows(sources, which, begins, counts)
    for _ in range(2):
        first = data.draw(st.integers(0, 39))
        out = np.empty((data.draw(st.integers(1, 40 - first)), width, *shape), np.float32)
        assert rows.copy(out, slice(first, first + len(out)))
        for row, at in zip(out, range(first, 40), strict=False):
            source = sources[which[at]]
            np.testing.assert_array_equal(row[: counts[at]], source.values[begins[at] :][: counts[at]] * source.scale)


def test_an_empty_row_may_begin_anywhere():
    begins, out = np.array([-(2**30), 2**28, 2**40, 3]), np.empty((4, 8), np.float32)
    rows = ShortRows(sources := sources_of("f4", "f4", "f4"), np.ones(4, int), begins, np.array([0, 0, 0, 8]))
    assert rows.copy(out, slice(None))
    np.testing.assert_array_equal(out[3], sources[1].values[3:11])


@pytest.mark.parametrize(
    ("dtypes", "width", "reach"),
    [("f4 f4 f4", 3, 2**31), ("f4 f4 f4", 51, 2**31), ("f4 i2 f4", 8, 2**31), ("f4 f4 f4", 8, 360)],
    ids=["rows that a view would hold itself", "wider than a source", "stored differently", "a source out of reach"],
)
def test_what_views_cannot_describe_is_left_to_the_caller(dtypes, width, reach, monkeypatch):
    monkeypatch.setattr(short_rows, "REACH_BYTES", reach)
    rows = ShortRows(sources_of(*dtypes.split()), np.arange(3), np.zeros(3, int), np.full(3, 3))
    assert not rows.copy(out := np.zeros((3, width), np.float32), slice(None))
    assert not out.any()
