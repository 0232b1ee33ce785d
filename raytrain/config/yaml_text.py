"""YAML as configs need it: `1e-3` is a number, a key may not repeat, and size is bounded."""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from raytrain.errors import InputError
from raytrain.references import reference_to

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with every alias written out
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")

_PASTED_SPACE = re.compile(r"(?m)^[ \u00a0-]+|:\u00a0+")  # no-break spaces from a web page, where YAML needs spaces


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keys are checked here, as written: later a mapping also holds those that `<<` brought, which may repeat."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            if node.flow_style and key.style is None and value.value == "" and re.search("[:=]", key.value):
                cure = re.sub(r"\s*[:=]\s*", ": ", key.value, count=1)
                problem = f"'{key.value}' would be a key with no value; write {cure}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _cls in (_Loader, _Dumper):
    _cls.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))
# A date, such as a folder named 2025-01-31, stays text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(text: str, where: str) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{where}: a config may be {MAX_BYTES >> 20} MiB at most")
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids
    text = _PASTED_SPACE.sub(lambda match: match[0].replace("\u00a0", " "), text)
    try:
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if "\n" not in text or error.problem_mark is None:
            raise InputError(f"{where}: not valid YAML: {error.problem}") from None
        line = error.problem_mark.line + 1
        raise InputError(f"{where} line {line}: not valid YAML: {error.problem}{_cure(error)}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: not valid YAML: {error}") from None


def _cure(error: yaml.MarkedYAMLError) -> str:
    """The parser often stumbles only on a line after the slip."""
    problem, context = str(error.problem), str(error.context)
    if "'\\t'" in problem:
        return "; indent with spaces"
    if error.context_mark and ("flow" in context or "quoted" in context):
        opened = error.context_mark.line + 1
        return f"; close the {'quote' if 'quoted' in context else 'bracket'} that line {opened} opens"
    if "mapping values" in problem or "block" in context or "simple key" in context:
        return "; here and on the line above, write `key: value`, and indent the keys of a section alike"
    return ""


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def plain_data(value: Any) -> Any:
    """`value` as YAML and JSON can hold it."""
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, type):
        return reference_to(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy":
        return value.tolist()
    return f"<{type(value).__name__} given in Python>"


def _check_size(text: str, where: str) -> None:
    """Count from the parser's events, before anything is built: a few aliases can stand for billions of values."""
    values = 0
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise InputError(f"{where}: the alias *{event.anchor} stands inside its own anchor")
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = values - start
        else:
            values += 1
        if len(open_nodes) > MAX_DEPTH:
            raise InputError(f"{where}: a config may be nested {MAX_DEPTH} levels deep at most")
        if values > MAX_VALUES:
            raise InputError(f"{where}: a config may hold {MAX_VALUES:,} values at most, counting each use of an alias")
