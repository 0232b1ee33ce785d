"""The README's and the tutorial's snippets work as they stand, in order, in an empty folder.

A block whose first line is a comment with only a file's name is written to that file. Any other `python` block is run
as a script, and each line of an `sh` block as a command. Installs and what needs a cluster stand in `bash` blocks.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import raytrain.tune
from raytrain.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]


def steps(page):
    """("write", name, text) or a command's words."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    for number, (language, text) in enumerate(blocks):
        if title := re.match(r"# ([\w./-]+\.\w+)\n", text):
            yield "write", title[1], text
        elif language == "python":
            yield "write", f"snippet{number}.py", text
            yield "python", f"snippet{number}.py"
        elif language == "sh":
            yield from filter(
                None, (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
            )


def follow(page, run):
    for program, *arguments in steps(page):
        if program == "write":
            Path(arguments[0]).parent.mkdir(parents=True, exist_ok=True)
            Path(arguments[0]).write_text(arguments[1], encoding="utf-8")
        elif program == "cd":
            os.chdir(*arguments)
        else:
            run(program, arguments)


def in_this_process(program, arguments):
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
        return
    with pytest.raises(SystemExit) as end:
        main(arguments)
    assert end.value.code == 0, arguments


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_sh_blocks_hold_only_what_is_run_here(page):
    programs = {program for program, *_ in steps(page)}
    assert "raytrain" in programs and programs <= {"raytrain", "python", "cd", "write"}


def test_the_tutorial_ends_with_a_model_that_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    follow("docs/tutorial.md", in_this_process)
    assert "high" in capsys.readouterr().out.splitlines()
    assert len((tmp_path / "exp/pitch/history.jsonl").read_text().splitlines()) == 10
    for name in re.findall(r"^\| \[?`([\w.]+)`", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.MULTILINE):
        assert (tmp_path / "exp/pitch" / name).exists()


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.timeout(900)
def test_the_readme_ends_with_an_average(tmp_path, monkeypatch, ray_env):
    def as_typed(program, arguments):
        command = [Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, env=ray_env, capture_output=True, text=True)
        assert done.returncode == 0, f"{program} {arguments}\n{done.stderr}"

    monkeypatch.chdir(tmp_path)
    follow("README.md", as_typed)
    assert list(tmp_path.rglob("*.ave.pth"))


@pytest.mark.parametrize("pattern", ["README.md", "docs/*.md", "examples/README.md", "examples/*/README.md"])
def test_links_lead_to_files(pattern):
    links = [
        page.parent / target
        for page in ROOT.glob(pattern)
        for target in re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8"))
    ]
    assert [str(link) for link in links if not link.exists()] == []


def test_the_references_name_every_public_name_and_command():
    """`raytrain.hooks` is listed whole by the site's build."""
    entries = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {*raytrain.__all__, *raytrain.tune.__all__} - set(entries) == set()
    rows = re.findall(r"^\| `(\w+)", (ROOT / "docs/commands.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(COMMANDS) - set(rows) == set()
