import numpy as np
import pytest
from scipy import stats

from raytrain.search.bootstrap import Resampler, difference_interval


def of(values, weights=1):
    return Resampler.of_means("batches", np.stack([values * weights, np.ones_like(values) * weights], 1))


def test_the_interval_is_scipys_paired_one():
    rng = np.random.default_rng(0)
    weights, first = rng.integers(1, 30, 200), rng.normal(0, 10, 200)
    second = first - rng.normal(0.1, 0.3, 200)

    def gain(first, second, weights, axis):
        return np.average(first - second, axis, weights)

    expected = stats.bootstrap((first, second, weights), gain, paired=True, method="percentile", rng=rng)
    found = difference_interval(of(first, weights), of(second, weights), 4000, seed=1)
    assert found == pytest.approx(list(expected.confidence_interval), abs=0.004)
    assert found[0] > 0  # which unpaired draws could never show


def test_it_says_why_there_is_no_interval():
    assert "needs 10 batches, and there are 9" in difference_interval(of(np.ones(9)), of(np.zeros(9)), 100, 0)
    lonely = of(np.ones(10), np.arange(10) == 0)
    assert "not finite" in difference_interval(lonely, lonely, 100, 0)
    needs_all = Resampler("records", 10, lambda drawn: dict.fromkeys(drawn, 1.0)[3])
    assert "KeyError" in difference_interval(needs_all, needs_all, 100, 0)
