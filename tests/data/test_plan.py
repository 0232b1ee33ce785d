"""The plan's promises, on lengths alone."""

import hashlib
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from raytrain.data.plan import buckets
from raytrain.data.plan.chunking import Chunking
from raytrain.data.plan.epochs import Epochs
from raytrain.data.plan.protocol import Catalog, Rules
from raytrain.data.plan.random import hashed, permuted, stable_order
from raytrain.errors import InputError


def epochs_of(lengths, rules, bounds=None, **more):
    lengths = np.array(lengths, np.int64)
    usable = np.flatnonzero(rules.chunking.usable(lengths)) if rules.chunking else np.arange(len(lengths))
    return Epochs(Catalog(lengths, usable, bounds or (0, len(lengths)), **more), rules)


def batches(epochs, epoch=1, start=0, stop=None):
    """Each batch as a list of (record, start, width, seed)."""
    found = []
    for chunks in epochs.chunks(epoch, start, epochs.steps(epoch) if stop is None else stop):
        edges, widths, records, starts, seeds = (array.tolist() for array in chunks)
        for rows, width in zip(pairwise(edges), widths, strict=True):
            found.append([(records[at], starts[at], width, seeds[at]) for at in range(*rows)])
    return found


def cuts(found):
    return [chunk[:3] for batch in found for chunk in batch]


def records_of(found):
    return [chunk[0] for batch in found for chunk in batch]


def bucket_sizes(epochs):
    """The first round's chunks of each group and width."""
    first, groups = epochs.round(0), epochs.catalog.groups
    choices, counts = first.cut(first.visits)
    return np.bincount(2 * choices + (0 * first.visits if groups is None else groups[first.visits]), counts)


def spread(count, low, high):
    return (low + hashed(7, np.arange(count)) % (high - low)).astype(np.int64)


@st.composite
def plans(draw, training=True, chunked=True, capped=False):
    lengths = draw(st.lists(st.integers(1, 120), min_size=3, max_size=40))
    grid = draw(st.sampled_from([1, 1, 4]))
    widths = tuple(grid * width for width in sorted(draw(st.sets(st.integers(1, 12), min_size=1, max_size=3))))
    chunking = Chunking(widths, draw(st.sampled_from([0.1, 0.5, 1.0, 1.7])), draw(st.booleans()), grid)
    if chunked is False or (chunked is None and draw(st.booleans())):
        chunking = None
    rules = Rules(draw(st.integers(1, 5)), chunking, training, draw(st.integers(0, 9)), draw(st.integers(1, 9)))
    if capped:
        rules = replace(rules, **draw(st.sampled_from([{}, {"epoch_steps": 7}, {"epoch_records": 25}])))
    numbers = np.arange(len(lengths))
    more = {"groups": draw(st.sampled_from([None, numbers % 2]))}
    if draw(st.booleans()):
        more |= {"locality": numbers // 4, "bands": draw(st.integers(1, 4))}
    epochs = epochs_of(lengths, rules, **more)
    assume(len(epochs.catalog.usable))
    try:
        for epoch in (1, 2, 3):
            epochs.locate(epoch, epochs.steps(epoch))
    except InputError:
        assume(False)
    return epochs


def shift_of(chunking, width):
    return max(1, int(width * chunking.shift_ratio) // chunking.grid) * chunking.grid


@given(plans())
def test_training_cuts_records_as_espnet_does_and_drops_only_partial_batches(epochs):
    chunking, size, lengths = epochs.rules.chunking, epochs.rules.batch_size, epochs.catalog.lengths
    found = batches(epochs)
    assert all(len(batch) == size for batch in found)
    assert len(set(cuts(found))) == len(cuts(found))
    drawn = {}
    for record, start, width in cuts(found):
        shift, slack = shift_of(chunking, width), max(lengths[record] - width, 0)
        assert lengths[record] >= width or (chunking.pad and width == chunking.widths[0])
        assert start <= slack and start % shift <= slack % shift and start % chunking.grid == 0
        assert drawn.setdefault(record, (width, start % shift)) == (width, start % shift)
    assert len(cuts(found)) == size * (bucket_sizes(epochs) // size).sum() == epochs.size(0)[1]
    if size == 1:
        counts = {record: max(lengths[record] - w, 0) // shift_of(chunking, w) + 1 for record, (w, _) in drawn.items()}
        assert Counter(records_of(found)) == counts and sorted(counts) == epochs.catalog.usable.tolist()


@given(plans(training=False))
def test_validation_has_every_chunk_once_whatever_the_epoch_and_seed(epochs):
    chunking, lengths = epochs.rules.chunking, epochs.catalog.lengths
    found = batches(epochs)
    widths = {record: width for record, _, width in cuts(found)}
    assert sorted(cuts(found)) == [
        (record, start, widths[record])
        for record in epochs.catalog.usable
        for start in range(0, max(lengths[record] - widths[record], 0) + 1, shift_of(chunking, widths[record]))
    ]
    assert batches(Epochs(epochs.catalog, replace(epochs.rules, seed=99)), epoch=5) == found


@given(st.booleans().flatmap(lambda training: plans(training, chunked=False)))
def test_whole_sequences_come_once_each_and_only_training_drops_any(epochs):
    records, groups = records_of(batches(epochs)), epochs.catalog.groups
    sizes = np.bincount(np.zeros(len(epochs.catalog.lengths), int) if groups is None else groups)
    dropped = (sizes % epochs.rules.batch_size).sum() if epochs.rules.training else 0
    assert len(set(records)) == len(records) == sizes.sum() - dropped


@given(st.booleans().flatmap(lambda training: plans(training, chunked=None)))
def test_a_batch_never_mixes_groups(epochs):
    assume(epochs.catalog.groups is not None)
    assert all(len({chunk[0] % 2 for chunk in batch}) == 1 for batch in batches(epochs))


@given(plans(chunked=None, capped=True), st.data())
def test_a_fresh_plan_gives_the_same_batches_from_any_step(epochs, data):
    *_, whole = (batches(epochs, epoch) for epoch in (1, 2, 3))
    start = data.draw(st.integers(0, len(whole)))
    stop = data.draw(st.integers(start, len(whole)))
    assert len(whole) == epochs.steps(3)
    assert batches(Epochs(epochs.catalog, epochs.rules), 3, start, stop) == whole[start:stop]


def test_widths_stay_interleaved_and_complete_over_many_stretches():
    epochs = epochs_of(spread(900, 40, 200), Rules(2, Chunking((5, 10, 40))))
    found = batches(epochs)
    assert len(found) > 4 * buckets._STRETCH
    assert len(set(cuts(found))) == 2 * len(found) == 2 * (bucket_sizes(epochs) // 2).sum()
    for start in (1, 1000, 2047, len(found) - 1):
        assert batches(epochs, 1, start, min(start + 1100, len(found))) == found[start : start + 1100]


def test_a_late_step_of_a_vast_epoch_needs_no_array_of_steps():
    epochs = epochs_of([10**12] * 30, Rules(8, Chunking((10, 20))))
    last = epochs.steps(1)
    assert last > 10**11
    assert len(set(cuts(batches(epochs, 1, last - 3, last)))) == 24


@pytest.mark.parametrize("widths", [(10,), (10, 20)])
def test_epoch_steps_go_on_through_the_corpus(widths):
    rules = Rules(4, Chunking(widths))
    plain, capped = (epochs_of(spread(20, 20, 60), each) for each in (rules, replace(rules, epoch_steps=9)))
    stream = [batch for epoch in range(1, 9) for batch in batches(plain, epoch)]
    assert [batch for epoch in range(1, 11) for batch in batches(capped, epoch)] == stream[:90]


def test_epoch_records_go_on_through_the_corpus():
    epochs = epochs_of([10] * 10, Rules(1, Chunking((10,)), epoch_records=4))
    seen = [records_of(batches(epochs, epoch)) for epoch in range(1, 6)]
    assert [len(records) for records in seen] == [4] * 5
    assert len({*seen[0], *seen[1]}) == 8
    assert Counter(np.concatenate(seen).tolist()) == dict.fromkeys(range(10), 2)


def test_weights_are_shares_of_the_rows_however_long_the_records():
    epochs = epochs_of([100] * 200 + [10] * 50, Rules(10, Chunking((10,), 1.0), weights=(1, 3)), (0, 200, 250))
    found = batches(epochs)
    for part in np.array_split(np.array(records_of(found)), 3):
        assert (part >= 200).mean() == pytest.approx(0.75, abs=0.08)
    assert len({chunk[3] for batch in found for chunk in batch}) == 10 * len(found), "each repeat is augmented anew"
    large = {record for epoch in range(1, 6) for record in records_of(batches(epochs, epoch)) if record < 200}
    assert len(large) == 200


def test_one_long_record_does_not_exceed_its_weight():
    epochs = epochs_of([10_000] + [10] * 100, Rules(10, Chunking((10,), 1.0), weights=(1, 1)), (0, 1, 101))
    assert np.mean(np.array(records_of(batches(epochs))) == 0) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("chunking", [Chunking((20, 40)), None])
@pytest.mark.parametrize("locality", [None, np.arange(2000) // 100])
def test_records_sorted_by_label_are_mixed_through_the_whole_epoch(chunking, locality):
    found = batches(epochs_of(spread(2000, 40, 100), Rules(16, chunking, window=8), locality=locality))
    for part in np.array_split(np.arange(len(found)), 5):
        assert 0.3 < np.mean([chunk[0] >= 1000 for step in part for chunk in found[step]]) < 0.7
        assert len({found[step][0][2] for step in part}) == (2 if chunking else 1)
    assert np.mean([len({chunk[0] >= 1000 for chunk in batch}) == 2 for batch in found]) > 0.95


@pytest.mark.parametrize("chunking", [Chunking((20, 40)), None])
def test_bands_keep_few_row_groups_in_use(chunking):
    epochs = epochs_of(spread(20_000, 40, 100), Rules(64, chunking), locality=np.arange(20_000) // 100, bands=25)
    found = batches(epochs)
    in_use = [len({record // 100 for record in records_of(found[at : at + 4])}) for at in range(0, len(found), 4)]
    assert 4 < np.mean(in_use) < 20


def test_a_window_of_steps_reads_few_records_and_a_batch_many():
    found = batches(epochs_of([1000] * 400, Rules(8, Chunking((20,)), window=16)))
    assert len(set(records_of(found[32:48]))) <= 16
    assert all(len({chunk[0] for chunk in batch}) == 8 for batch in found)
    assert np.mean([0 < second[0][1] - first[0][1] <= 10 for first, second in pairwise(found)]) < 0.15


def test_whole_sequences_are_grouped_by_length_yet_differ_by_epoch():
    lengths = spread(320, 100, 2000)
    epochs = epochs_of(lengths, Rules(16))
    first, second = ([[chunk[0] for chunk in batch] for batch in batches(epochs, epoch)] for epoch in (1, 2))
    longest = [lengths[batch].max() for batch in first]
    assert 16 * sum(longest) < 1.2 * lengths.sum()
    assert sorted(longest) != longest != sorted(longest, reverse=True)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) <= 2


def test_no_part_of_a_record_is_left_out_in_every_epoch():
    epochs = epochs_of([104], Rules(4, Chunking((20,))))
    assert {start for epoch in range(1, 200) for _, start, _ in cuts(batches(epochs, epoch))} == {
        10 * chunk + offset for chunk in range(9) for offset in range(5)
    }


def test_seed_and_epoch_do_not_collide():
    first, second = (epochs_of([100] * 9, Rules(4, Chunking((20,)), seed=seed)) for seed in (0, 1))
    assert cuts(batches(first, 2)) != cuts(batches(second, 1)) != cuts(batches(first, 1))


@given(st.integers(0, 2**64 - 1), st.integers(1, 300))
def test_permuted_is_a_permutation(key, size):
    assert sorted(permuted(np.full(size, key, np.uint64), np.arange(size), np.array(size))) == list(range(size))


def test_permuted_never_changes_at_the_sizes_where_its_integers_widen():
    released = {
        127: [70, 86, 9],
        128: [61, 88, 82],
        32767: [31441, 1781, 5818],
        32768: [23013, 24129, 16226],
        2**31: [2060609408, 712702679, 577226134],
    }
    for size, places in released.items():
        found = permuted(np.arange(3, dtype=np.uint64), np.array([0, size // 2, size - 1]), np.array(size))
        assert (found.tolist(), found.dtype) == (places, np.int64)


@given(st.lists(st.integers(0, 5) | st.integers(0, 2**62), max_size=200))
def test_stable_order_is_a_stable_argsort(keys):
    assert stable_order(np.array(keys, np.int64)).tolist() == sorted(range(len(keys)), key=keys.__getitem__)


def test_the_hash_is_splitmix64():
    assert hashed(0, np.array([1, 2])).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


CUT = Chunking((8, 16, 24), 0.3, pad=True, grid=2)
STORED = {"locality": np.arange(600) // 25, "bands": 3, "groups": np.arange(600) % 3}
GOLDEN = {
    "one width": (Rules(7, Chunking((20,)), seed=1), {}, "b390e28aa4f8c325"),
    "widths": (Rules(3, CUT, seed=2, window=5), {}, "5b82e2d88af713b7"),
    "row groups": (Rules(7, CUT), STORED, "3303b1fdfc27a674"),
    "whole": (Rules(7, window=5), {}, "63fcbbf6ce99ae3d"),
    "whole row groups": (Rules(7), STORED, "d054337a94eaf43c"),
    "epoch steps": (Rules(64, CUT, epoch_steps=100), {}, "5545ce789f085128"),
    "epoch records": (Rules(7, CUT, epoch_records=250), STORED, "7514c97c6b46d2d8"),
    "weights": (Rules(7, CUT, weights=(0.3, 0.7)), {"bounds": (0, 500, 600)}, "ab35884754e02af9"),
    "validation": (Rules(7, CUT, training=False), STORED, "0654ee8c21000f4f"),
    "whole validation": (Rules(7, training=False), {}, "9d5abbd423c85910"),
}


@pytest.mark.parametrize("case", GOLDEN)
def test_the_plan_never_changes(case):
    """Runs that are stored already resume through the plan. Never update these digests: add a setting instead."""
    rules, more, digest = GOLDEN[case]
    found = batches(epochs_of(spread(600, 4, 90), rules, **more), epoch=3)
    assert hashlib.sha256(repr(found).encode()).hexdigest()[:16] == digest
