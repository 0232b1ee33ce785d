"""The parts of a run's page on the search, on odd steps and on going back; and the page of a long run."""

import json

import pytest

from tests.reporting.pages import HOSTILE, Page, scripted_run

COMPARISON = {
    "key": "loss/test",
    "held_out": True,
    "score": 0.11,
    "best_epoch_score": 0.12,
    "gain": 0.01,
    "interval": [0.002, 0.02],
    "beyond_noise": True,
    "over": "records",
    "count": 300,
}
SEARCH = {
    "criterion": "valid.loss:min",
    "epochs": [6, 3, 5, 7],
    "steps": None,
    "method": "greedy",
    "score": 0.09,
    "best_epoch": {"epoch": 5, "score": 0.1},
    "tried": [
        {"method": "window", "epochs": [1, 2], "steps": None, "score": None},
        {"method": "steps", "epochs": [4, 7], "steps": [41, 70], "score": 0.095},
        {"method": "greedy", "epochs": [6, 3, 5, 7], "steps": None, "score": 0.09},
    ],
    "after_epoch": 6,
    "complete": False,
    "comparison": COMPARISON,
}


@pytest.fixture
def folder(tmp_path):
    return scripted_run(tmp_path, [0.5, 0.3])


def searched(folder, **changes):
    folder.write_bytes("valid.loss.search.json", json.dumps(SEARCH | changes).encode())
    return Page(folder.root)


def odd_step(folder, step, ids):
    values = {"epoch": 1, "problem": "loss is nan", "ids": ids, "records": len(ids) + 2, "limited": False}
    folder.add_event("odd_step", step=step, **values)


def test_a_search_is_shown_with_its_tries_best_first(folder):
    page = searched(folder)
    assert page.row("Chosen: greedy selection") == ["epochs 3, 5-7", "0.09"]
    assert page.row("Best single epoch") == ["epoch 5", "0.1"]
    tries = page.rows[page.rows.index(["Method", "Of", "valid.loss"]) + 1 :][:3]
    assert [row[1:] for row in tries] == [
        ["epochs 3, 5-7", "0.09"],
        ["steps 41 to 70", "0.095"],
        ["epochs 1, 2", "NaN"],
    ]
    for said in (
        "gain is beyond noise",
        "0.002 to 0.02, over 300 records",
        "no part in the choice",
        "which is the budget",
        "after epoch 6",
    ):
        assert said in page.text


@pytest.mark.parametrize(
    ("comparison", "said"),
    [
        (None, "not tested against noise"),
        (COMPARISON | {"interval": None, "beyond_noise": None, "why_no_interval": "too few"}, "may be noise: too few"),
        (COMPARISON | {"beyond_noise": False, "interval": [-0.01, 0.03]}, "within noise"),
        (COMPARISON | {"gain": -0.01, "interval": [-0.02, -0.002], "key": HOSTILE}, "worse than the best epoch"),
    ],
)
def test_no_gain_is_claimed_that_was_not_shown(folder, comparison, said):
    page = searched(folder, comparison=comparison)
    assert said in page.text and "gain is beyond noise" not in page.text and page.is_inert()


def test_a_damaged_search_is_named_and_the_page_is_written(folder):
    folder.write_bytes("valid.loss.search.json", b'{"epochs": [1')
    assert "valid.loss.search.json cannot be read" in Page(folder.root).text


def test_odd_steps_name_their_records_as_text_unless_they_were_undone(folder):
    odd_step(folder, 3, ["a", HOSTILE])
    odd_step(folder, 15, ["b"])
    folder.add_event("went_back", epoch=1, step=10, aside="set_aside/1")
    page = Page(folder.root)
    assert page.row("3")[:2] == ["1", "loss is nan"] and f"a {HOSTILE} and 2 more" in page.text and page.is_inert()
    assert "15" not in [row[0] for row in page.rows] and "Went back to epoch 1" in page.text


def test_the_page_of_a_thousand_epochs_stays_small(tmp_path):
    losses = [None if epoch in (500, 502) else 1 / epoch for epoch in range(1, 1001)]
    page = Page(scripted_run(tmp_path, losses, **{f"class{at}": 0.5 for at in range(60)}).root)
    assert len(page.source) < 600_000 and page.series[:2] == [["train", 0], ["valid", 1]]  # only epoch 501 is a dot
    assert "One epoch in 3" in page.text and page.row("1000")[0] == "10000"
