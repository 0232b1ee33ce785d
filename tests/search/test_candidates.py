from hypothesis import given
from hypothesis import strategies as st

from raytrain.config import Criterion
from raytrain.search.candidates import Pool, try_averages, winner

LOSS, ACC = Criterion.parse("valid.loss:min"), Criterion.parse("valid.acc:max")


def sets(tried, method):
    return [sorted(each.epochs) for each in tried if each.method == method]


def test_greedy_comes_first_and_keeps_only_what_does_no_harm():
    scores = {(4,): 1.0, (4, 2): 1.1, (4, 5): 0.9, (4, 5, 1): 0.9}
    tried, complete = try_averages(Pool(LOSS, range(1, 6), [4, 2, 5, 1]), lambda each: scores.get(each.epochs, 2), 100)
    assert [each.epochs for each in tried][:4] == list(scores)
    assert sets(tried, "nbest") == [[2, 4, 5], [1, 2, 4, 5]]
    assert sets(tried, "window") == [[1, 2]]  # 3 was pruned, and greedy has tried 4 and 5
    assert complete
    assert winner(tried, LOSS).epochs == (4, 5, 1)


def test_windows_follow_the_saved_epochs_and_take_in_those_that_were_not_validated():
    pool = Pool(ACC, saved=[2, 4, 6], ranked=[6], unranked=[4, 2], step_means=[2, 4, 6])
    tried, _ = try_averages(pool, lambda each: None if each.is_average else 0.5, 100)
    assert sets(tried, "window") == [[4, 6], [2, 4, 6], [2, 4]]
    assert sets(tried, "steps") == [[5, 6], [3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [3, 4], [1, 2, 3, 4], [1, 2]]
    assert winner(tried, ACC).epochs == (6,)


def test_a_long_run_leaves_every_method_a_share_of_the_budget():
    epochs = list(range(1, 1001))
    pool = Pool(LOSS, epochs, epochs[::-2] + epochs[-2::-2], step_means=epochs)
    tried, complete = try_averages(pool, lambda each: float(len(each.epochs)), 100)
    assert (len(tried), complete) == (100, False)
    assert all(len(sets(tried, method)) >= 15 for method in ("greedy", "nbest", "window", "steps"))


@given(
    st.permutations(range(1, 8)), st.integers(1, 40), st.sampled_from([LOSS, ACC]), st.randoms(use_true_random=False)
)
def test_nothing_is_scored_twice_or_past_the_budget_and_the_best_wins(ranked, budget, by, rng):
    asked = []

    def score(each):
        asked.append((frozenset(each.epochs), each.over_steps))
        return rng.choice([None, 0.0, 1.0, 2.0]) if each.is_average else 1.0

    tried, complete = try_averages(Pool(by, range(1, 8), ranked, step_means=[5, 6, 7]), score, budget)
    assert len(asked) == len(set(asked)) == len(tried) <= budget
    assert complete or len(tried) == budget
    assert tried[winner(tried, by)] == (min if by.mode == "min" else max)(v for v in tried.values() if v is not None)
