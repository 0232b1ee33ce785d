"""`checkpoint.full_every` and `--from-epoch`."""

import json
import shutil
from contextlib import suppress
from itertools import count

import pytest

from benchmarks.fault_checks import outcome
from raytrain import Hook, InputError, Trainer
from raytrain.cli import main
from raytrain.display import show_nothing
from raytrain.store import atomic
from raytrain.store.folder import RunFolder
from raytrain.store.full_states import FullStates
from raytrain.store.going_back import finish_going_back, go_back
from tests.kills import KillAt, Killed, train
from tests.toy import Recorder, final_weights, fit, same_bits, toy_config

SETTINGS = {
    "train.epochs": 5,
    "train.threads": 1,
    "data.epoch_steps": 3,
    "options": {"dropout": 0.2},
    "checkpoint.full_every": 2,
    "hooks": ["ema", "step_average", {"name": "jsonl", "interval": 2}],
}


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    fit(toy_config(folder := tmp_path_factory.mktemp("unbroken"), SETTINGS))
    assert not (folder / "run/1epoch.pth").exists()  # it ranked at epoch 2, and was pruned later
    return folder / "run"


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run", symlinks=True)


def config_of(run, **changes):
    return toy_config(run.parent, SETTINGS | {key.replace("__", "."): value for key, value in changes.items()})


def test_going_back_and_on_gives_the_unbroken_run_and_loses_no_file(run, unbroken):
    others = ["valid.loss.search.pth", "valid.loss.search.json", "4epoch.step-mean.pth", "valid.loss.ave.onnx"]
    others += ["search.partial.pth", "steps.2to4epoch.pth"]
    for name in (*others, "notes.txt"):
        (run / name).write_text(name)
    before = contents(run)
    fit(config_of(run), seen := Recorder(), from_epoch=2)
    assert len(seen.batches) == 9 and outcome(run) == outcome(unbroken)
    assert [name for name in (*others, "notes.txt") if (run / name).exists()] == ["notes.txt"]
    aside, now = contents(run / "set_aside/1"), contents(run)
    assert [name for name, content in before.items() if content not in (aside.get(name), now.get(name))] == []
    assert set(others) < set(aside) and FullStates(RunFolder(run)).epochs() == [2, 4]


def test_the_best_of_that_time_come_back_and_what_was_set_aside_is_a_run(run, tmp_path):
    short = fit(toy_config(tmp_path / "short", SETTINGS | {"train.epochs": 2}))
    back = fit(config_of(run, train__epochs=2), from_epoch=2)
    assert back.averages["valid.loss.ave_2best"].epochs == [2, 1] and back.history == short.history
    assert outcome(run) == outcome(tmp_path / "short/run")
    assert len(fit(config_of(run, output=str(run / "set_aside/1")), from_epoch=4).history) == 5


def test_going_back_lets_a_run_pass_over_steps_that_were_behind_it(run, tmp_path):
    with pytest.raises(InputError, match="unless --from-epoch"):
        fit(config_of(run, train__skip_steps="8-9"))
    whole = fit(toy_config(tmp_path / "whole", SETTINGS | {"train.skip_steps": "8-9"}))
    back = fit(config_of(run, train__skip_steps="8-9"), from_epoch=2)
    assert back.history == whole.history and same_bits(final_weights(back), final_weights(whole))


def test_neither_a_second_fit_nor_the_plain_command_goes_back_again(run, unbroken):
    trainer = Trainer(config_of(run), [kill := KillAt(13)], from_epoch=2, show=show_nothing)
    with pytest.raises(Killed):
        trainer.fit()
    kill.step = 14
    with pytest.raises(Killed):
        trainer.fit()
    fit(config_of(run), seen := Recorder())
    assert len(seen.batches) == 3 and outcome(run) == outcome(unbroken)
    assert [path.name for path in (run / "set_aside").iterdir()] == ["1"]


def test_kills_all_along_the_way_are_mended(unbroken, tmp_path, monkeypatch):
    def killed_after(changes, root):
        left = iter(range(changes))

        def counted(change):
            def call(*arguments):
                if next(left, None) is None:
                    raise Killed
                change(*arguments)

            return call

        folder = RunFolder(shutil.copytree(unbroken, root, symlinks=True))
        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("_replace", "remove"):
                patch.setattr(atomic, name, counted(getattr(atomic, name)))
            go_back(folder, FullStates(folder).verified(2), show_nothing)
        return finish_going_back(RunFolder(root), show_nothing)

    def settled(root):
        found = {name: each for name, each in contents(root).items() if not name.endswith(".tmp")}
        return found | {"events.jsonl": [json.loads(line)["kind"] for line in found["events.jsonl"].splitlines()]}

    monkeypatch.setattr(atomic, "_sync", lambda location: None)
    assert killed_after(10_000, tmp_path / "whole") is None
    expected = settled(tmp_path / "whole")
    for changes in count(1, 5):
        reached = killed_after(changes, tmp_path / str(changes))
        assert settled(tmp_path / str(changes)) == expected, changes
        if reached is None:
            break
    assert changes > 50


@pytest.mark.parametrize("from_epoch", [None, 2])
def test_train_finishes_going_back_after_a_kill(run, unbroken, monkeypatch, from_epoch):
    def die(*arguments):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "write_history", die)  # by then the run has no checkpoint
        fit(config_of(run), from_epoch=2)
    fit(config_of(run), from_epoch=from_epoch)
    assert outcome(run) == outcome(unbroken) and len(list((run / "set_aside").iterdir())) == 1


def test_a_state_that_a_kill_came_in_front_of_is_kept_by_the_resume(tmp_path):
    class KillAfterCommit(Hook):
        priority = 0

        def after_checkpoint(self, run):
            if run.epoch == 2:
                raise Killed

    with pytest.raises(Killed):
        train(config := toy_config(tmp_path, SETTINGS | {"checkpoint.every_epochs": 3}), KillAfterCommit())
    assert (states := FullStates(RunFolder(config.output))).epochs() == []
    train(config)
    assert [states.verified(epoch).checkpoint.about["step"] for epoch in states.epochs()] == [6, 12]


def test_a_refusal_leaves_the_run_as_it_was(run, capsys):
    (run / "checkpoints/full/4/state.pt").write_bytes(b"")
    before = contents(run)
    for arguments, said in {
        "--from-epoch 3": "no whole state of epoch 3; epochs that have one: 2, 4",
        "--from-epoch 4": "is damaged: state.pt has 0 bytes",
        "--from-epoch 2 -o seed=1": "seed: was 0, is 1",
        "--from-epoch 2 -o train.skip_steps=6": "up to step 6",
        "--from-epoch 2 --overwrite": "give one of them",
    }.items():
        with pytest.raises(SystemExit) as end:
            main(["train", str(run / "config.yaml"), "-o", f"output={run}", *arguments.split()])
        assert end.value.code == 2 and said in capsys.readouterr().err
    assert contents(run) == before


def test_overwrite_deletes_the_whole_states(run):
    fit(config_of(run, train__epochs=1), overwrite=True)
    with pytest.raises(InputError, match=r"no other has one, which checkpoint\.full_every keeps"):
        fit(config_of(run), from_epoch=2)
