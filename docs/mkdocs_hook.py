"""Lays the site out like the repository, so that one link works in both.

README.md and the examples' READMEs are pages beside those of docs/. A link to a folder leads to its README, and a link
to a source file to a page that shows the file. Where such a link is a paragraph of its own, the file follows it; or
only one class of it, if the link reads like [`Digits` in digits.py](digits.py).
"""

import ast
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "examples/README.md", "examples/*/README.md", "docs/*.md")
ASSETS = ("docs/*.png", "docs/*.css")
LANGUAGES = {".py": "python", ".yaml": "yaml"}
TARGET = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")
LONE_LINK = re.compile(r"(?<=\n\n)\[(?:`(?P<name>\w+)` in )?[^\]\n]+\]\((?P<target>[\w./-]+\.(?:py|yaml))\)$", re.M)


class Doctests(griffe.Extension):
    """Fences the `>>>` examples of docstrings, which Markdown would take for quotations."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M)


def on_files(files, config):
    site = Files([file for file in files if file.src_dir != config.docs_dir])  # the theme's
    for path in _matching(PAGES + ASSETS):
        site.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    linked = {_resolved(page, target) for page in _matching(PAGES) for target in TARGET.findall(_text(page))}
    for path in sorted(filter(_is_source, linked)):
        content = f"# `{path}`\n\n{_code_block(path)}"
        site.append(File.generated(config, f"{path}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return site


def on_page_markdown(markdown, page, **_):
    def with_code(link):
        path = _resolved(page.file.src_uri, link["target"])
        return f"{link[0]}\n\n{_code_block(path, link['name'])}" if _is_source(path) else link[0]

    def to_page(target):
        path = _resolved(page.file.src_uri, target[0])
        if (ROOT / path).is_dir():
            return posixpath.join(target[0], "README.md")
        return f"{target[0]}.md" if _is_source(path) else target[0]

    return TARGET.sub(to_page, LONE_LINK.sub(with_code, markdown))


def _matching(patterns):
    return sorted(path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern))


def _resolved(page, target):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), target))


def _is_source(path):
    return Path(path).suffix in LANGUAGES and (ROOT / path).is_file()


def _text(path):
    return (ROOT / path).read_text(encoding="utf-8")


def _code_block(path, name=None):
    code = _text(path)
    if name:
        classes = {node.name: node for node in ast.parse(code).body if isinstance(node, ast.ClassDef)}
        if name not in classes:
            raise PluginError(f"{path} has no class {name}; mend the link that names it")
        code = ast.get_source_segment(code, classes[name])
    return f"```{LANGUAGES[Path(path).suffix]}\n{code.rstrip()}\n```"
