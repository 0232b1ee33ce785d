import pytest
import torch

from raytrain import Config, InputError, Task
from raytrain.task import build_task, find_task
from tests.toy import Net, Toy

SOURCE = "from raytrain import Task\nclass Mine(Task):\n    answer = {}\nclass Other: pass\n"


def test_a_task_is_found_by_name_module_or_file(tmp_path):
    class Named(Task, name="a-registered-task"):
        pass

    assert find_task("a-registered-task") is Named
    assert find_task("tests.toy:Toy") is Toy
    (tmp_path / "a_sibling.py").write_text("ANSWER = 42")
    (tmp_path / "mine.py").write_text("import a_sibling\n" + SOURCE.format("a_sibling.ANSWER"))
    assert find_task(f"{tmp_path}/mine.py:Mine").answer == 42


def test_files_of_one_name_stay_apart_and_hide_no_module(tmp_path):
    for answer in (1, 2):
        (tmp_path / str(answer)).mkdir()
        (tmp_path / f"{answer}/json.py").write_text(SOURCE.format(answer))
    assert [find_task(f"{tmp_path}/{answer}/json.py:Mine").answer for answer in (1, 2)] == [1, 2]
    assert __import__("json").dumps(1) == "1"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}/a.py:Mien", "did you mean 'Mine'"),
        ("{}/a.py:Other", "not a subclass"),
        ("no_such_module:Mine", "no module named"),
        ("no-such-task", "no task is registered"),
    ],
)
def test_a_wrong_reference_is_explained(tmp_path, name, message):
    (tmp_path / "a.py").write_text(SOURCE.format(0))
    with pytest.raises(InputError, match=message):
        find_task(name.format(tmp_path))


def test_a_method_with_other_arguments_is_refused_before_it_is_called():
    class Short(Toy):
        def transform(self, chunk):
            return chunk

    config = Config.from_dict({"task": Short, "output": "exp", "data": {"train": "a.csv", "batch_size": 1}})
    with pytest.raises(InputError, match=r"Short.transform must take \(self, chunk, rng, training\)"):
        build_task(config)


def test_the_default_step_names_a_field_that_the_model_needs():
    with pytest.raises(InputError, match="needs 'speech', but a batch holds audio"):
        Task().step(Net(), {"audio": torch.zeros(1)})
