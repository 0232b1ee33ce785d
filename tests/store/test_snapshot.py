import io
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain.errors import InputError
from raytrain.store.snapshot import Staging, decode, encode, snapshot


def stored(state):
    file = io.BytesIO()
    torch.save(encode(snapshot(state)), file)
    return decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**130, float("inf"), 1 + 2j, "naïve", b"", b"\xff\0", bytearray(b"ab"), (1, [2, (3,)])),
        *({1, 2}, frozenset({"a"}), Counter({3: 2}), deque([1.5], maxlen=4), range(1, 9, 2), Path("a/b")),
        *(defaultdict(list, a=[1]), OrderedDict(b=1, a=2), {(1, 2): "pair"}, {"__raytrain__": "set", "content": []}),
        *(np.float64(0.1), np.int8(-3), np.bool_(True), np.str_("é"), np.array(2.0), np.zeros((0, 3)), np.str_("")),
        *(np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(["a", "bc"]), {np.int64(1): 2}, torch.Size([2])),
        np.random.default_rng(0).bit_generator.state,
        torch.bfloat16,
    ],
    ids=repr,
)
def test_values_come_back_as_they_were(value):
    back = stored({"value": value})["value"]
    assert type(back) is type(value)
    assert repr(back) == repr(value)


@pytest.mark.parametrize("make", [np.float64, lambda n: np.full(4, n), lambda n: bytes([n, n])])
def test_values_of_one_size_are_not_taken_for_each_other(make):
    values = [make(n) for n in range(20)]
    assert repr(stored(values)) == repr(values)


@pytest.mark.parametrize("size", [2, 1 << 20])
def test_a_snapshot_does_not_follow_later_changes(size):
    state = {"w": torch.nn.Parameter(torch.zeros(size)), "seen": [np.zeros(2)], "n": Counter()}
    copy = snapshot(state)
    state["w"].data += 1
    state["seen"][0] += 1
    state["n"]["a"] += 1
    assert (copy["w"].sum(), copy["seen"][0].sum(), copy["n"]) == (0, 0, {})
    assert not copy["w"].requires_grad


def test_tied_weights_stay_tied_and_views_shed_their_buffer():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    back = stored({"model": model.state_dict(), "view": torch.arange(1000.0)[:2]})
    assert back["model"]["0.weight"].data_ptr() == back["model"]["1.weight"].data_ptr()
    assert back["model"]._metadata == model.state_dict()._metadata
    assert back["view"].untyped_storage().nbytes() == 8


@pytest.mark.parametrize("value", [object(), np.array([object()]), defaultdict(lambda: 1), print])
def test_what_cannot_be_stored_is_named_by_its_key(value):
    with pytest.raises(InputError, match=r"cannot save 'hooks\.Mine\.seen\[1\]'"):
        snapshot({"hooks": {"Mine": {"seen": [0, value]}}})


def test_staging_memory_is_used_again_only_after_it_is_recycled():
    staging, state = Staging(), {"a": torch.zeros(3), "b": torch.ones(3)}
    first = snapshot(state, staging)
    state["a"] += 5
    second = snapshot(state, staging)
    assert (first["a"].tolist(), second["a"].tolist()) == ([0] * 3, [5] * 3)
    staging.recycle()
    third = snapshot(state, staging)
    assert (third["a"].tolist(), third["b"].tolist()) == ([5] * 3, [1] * 3)
    assert {each.data_ptr() for each in third.values()} <= {
        each.data_ptr() for each in (*first.values(), *second.values())
    }
