import pytest

from raytrain.config import Config
from raytrain.errors import InputError

BASE = """
task: net.py:Net
output: exp
options: {name: small, width: 8}
data: {train: train.csv, batch_size: 4}
train: {epochs: 5, optimizer: {name: SGD, lr: 0.1, momentum: 0.9}, scheduler: warmuplr}
"""


def child(tmp_path, text, overrides=()):
    (tmp_path / "common").mkdir(exist_ok=True)
    (tmp_path / "common" / "base.yaml").write_text(BASE)
    (tmp_path / "child.yaml").write_text(f"base: common/base.yaml\n{text}")
    return Config.load(tmp_path / "child.yaml", overrides)


def test_a_child_changes_single_keys_and_each_path_is_relative_to_its_own_file(tmp_path):
    config = child(tmp_path, "data: {valid: valid.csv}\noptions: {name: large}\ntrain:", ["seed=3"])
    assert config.data.train[0].path == f"{tmp_path}/common/train.csv"
    assert config.data.valid[0].path == f"{tmp_path}/valid.csv"
    assert config.task == f"{tmp_path}/common/net.py:Net"
    assert (config.options, config.train.epochs, config.seed) == ({"name": "large", "width": 8}, 5, 3)


def test_another_optimizer_does_not_inherit_the_arguments_of_the_old_one(tmp_path):
    assert child(tmp_path, "train: {optimizer: {name: adam}}").train.optimizer.arguments == {}
    assert child(tmp_path, "train: {optimizer: sgd}").train.optimizer.arguments == {"momentum": 0.9}


def test_a_child_adds_arguments_to_a_bare_name_or_removes_it(tmp_path):
    scheduler = child(tmp_path, "train: {scheduler: {warmup_steps: 9}}").train.scheduler
    assert (scheduler.name, scheduler.arguments) == ("warmuplr", {"warmup_steps": 9})
    assert child(tmp_path, "train: {scheduler: null}").train.scheduler is None


@pytest.mark.parametrize(
    ("base", "message"),
    [("a.yaml", r"circle.*a\.yaml -> a\.yaml"), ("b.yaml", r"'b\.yaml' not found"), ("[1]", "path of one config")],
)
def test_a_wrong_base_is_named(tmp_path, base, message):
    (tmp_path / "a.yaml").write_text(f"base: {base}")
    with pytest.raises(InputError, match=message):
        Config.load(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("text", "override", "start"),
    [
        ("", "train.epoch=3", "-o train.epoch: unknown key"),
        ("train: {epochs: 2}", "train.epochs=ten", "-o train.epochs: should be"),
        ("", "data.train.weight=-1", "-o data.train.0.weight: "),
        ("hooks: [ema]", "hooks.0.priority=[]", "-o hooks.0.priority: "),
        ("train: {epochs: 0}", "train.steps=3", "child.yaml: train.epochs: "),
        ("", "data.chunk.short=pad", "child.yaml: data.chunk.length: this key is required"),
        ("", "cluster.workers=[4,1]", "-o cluster: workers is"),
        ("data: {epoch_steps: 1}", "data.epoch_records=1", "base.yaml and child.yaml and -o: data: "),
    ],
)
def test_an_error_names_the_file_or_the_override_that_gave_the_key(tmp_path, text, override, start):
    with pytest.raises(InputError) as refused:
        child(tmp_path, text, [override])
    assert str(refused.value).startswith(start)


def test_an_error_in_a_base_names_the_base(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE.replace("epochs", "epoks"))
    (tmp_path / "child.yaml").write_text("base: base.yaml\ntrain: {steps: 3}")
    with pytest.raises(InputError, match=r"^base\.yaml: train\.epoks: "):
        Config.load(tmp_path / "child.yaml")
