import json

from tests.kills import train
from tests.toy import toy_config


def test_timers_count_each_part_of_the_loop(tmp_path):
    shown = []
    train(toy_config(tmp_path, {"hooks": ["profiler"], "train.epochs": 2}), show=shown.append)
    parts = json.loads((tmp_path / "run/logs/profile.rank0.json").read_text())
    calls = [parts[name]["calls"] for name in ("forward and backward", "optimizer", "validation", "checkpoint")]
    assert calls == [16, 16, 2, 2]
    assert sum(getattr(event, "text", "").startswith("profile: ") for event in shown) == len(parts)
    assert not list((tmp_path / "run/logs").glob("trace*"))


def test_a_trace_holds_the_steps_that_were_asked_for(tmp_path):
    train(
        toy_config(tmp_path, {"hooks": [{"name": "profiler", "trace": True, "skip": 2, "steps": 3}], "train.epochs": 1})
    )
    events = json.loads((tmp_path / "run/logs/trace.rank0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::cross_entropy_loss" for event in events) == 3
