import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.config.criterion import Criterion
from raytrain.errors import InputError
from raytrain.nbest.ranking import check_criteria, choose, rank

LOSS, ACC = Criterion.parse("valid.loss:min"), Criterion.parse("valid.acc:max")
LINE = {"epoch": 1, "step": 9, "train": {"loss": 1.0}, "valid": {"loss": 1.0, "acc": float("nan")}}


def history(stat, values):
    return [{"epoch": i, "valid": {} if value is None else {stat: value}} for i, value in enumerate(values, 1)]


def test_a_nan_never_ranks():
    assert choose(history("loss", [float("nan"), 0.5, 0.3, 0.4]), LOSS, [2])[0].epochs == (3, 4)


def test_an_absent_score_is_left_out_but_zero_is_not():
    assert rank(history("acc", [None, 0.0, 0.2]), ACC) == [3, 2]


def test_an_epoch_that_was_not_saved_never_ranks():
    lines = history("loss", [0.1, 0.2])
    lines[0]["saved"] = False
    assert rank(lines, LOSS) == [2]


@given(st.lists(st.sampled_from([None, float("nan"), float("inf"), -1.0, 0.0, 0.5])), st.sampled_from([LOSS, ACC]))
def test_ranks_are_in_order_and_ties_go_to_the_earlier_epoch(values, criterion):
    finite = [epoch for epoch, value in enumerate(values, 1) if value in (-1.0, 0.0, 0.5)]
    stable = sorted(finite, key=lambda epoch: values[epoch - 1], reverse=criterion.mode == "max")
    assert rank(history(criterion.stat, values), criterion) == stable


@pytest.mark.parametrize(("ns", "sizes"), [([5, 2, 10, 2], [2]), ([5, 10], [1])])
def test_too_large_an_n_is_skipped_with_one_line(ns, sizes):
    shown = []
    assert [len(choice.epochs) for choice in choose(history("loss", [3, 2, 1]), LOSS, ns, shown.append)] == sizes
    assert ["n = 5, 10, as only 3 epochs" in line.text for line in shown] == [True]


@pytest.mark.parametrize("name", ["valid.accuracy", "valid.los", "valid.ACC", "train.lsos", "valid_ema.loss"])
def test_a_misspelt_criterion_is_refused_with_the_names_that_exist(name):
    with pytest.raises(InputError, match=rf"'{name}'; the scores are train\.loss, valid\.acc, valid\.loss"):
        check_criteria([LOSS, Criterion.parse(f"{name}:max")], LINE)


def test_a_score_that_may_yet_appear_gets_a_warning_and_validation_is_waited_for():
    shown = []
    check_criteria([LOSS, ACC], LINE, shown.append)
    check_criteria([LOSS, ACC], {"epoch": 1, "train": {"loss": 1.0}}, shown.append)
    assert shown == []
    check_criteria([ACC], {**LINE, "valid": {"loss": 1.0}}, shown.append)
    assert [line.warning and "train.loss, valid.loss" in line.text for line in shown] == [True]
