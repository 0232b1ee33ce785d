"""Operations on a config's values before they are checked: merging, overrides and paths."""

import os
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from raytrain.config.source import resolve_sources
from raytrain.config.yaml_text import parse_yaml
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.references import split_reference

_SECTIONS = ("options", "data", "train", "checkpoint", "cluster")
NATIVE_KEYS = (*_SECTIONS, "task", "output", "seed", "hooks", "sweep", "report")
_NAMED = ("train.optimizer", "train.scheduler", "sweep.scheduler", "sweep.search", "hooks")
_TEXT_KEYS = ("task", "output", "data.cache", "output_dir", "Global.model", "Global.output", "Global.dataset_dir")
_SOURCE_KEYS = ("data.train", "data.valid", "data.train.path", "data.valid.path")  # text, unless written as YAML


def merge(base: Mapping[str, Any], values: Mapping[str, Any], within: str = "") -> dict[str, Any]:
    """`values` over `base`, mapping by mapping. An optimizer or scheduler of another name replaces the base's whole."""
    merged = dict(base)
    for key, value in values.items():
        old, place = merged.get(key), f"{within}{key}"
        if place in _NAMED:
            old, value = ({"name": each} if isinstance(each, str) else each for each in (old, value))
            if isinstance(old, Mapping) and isinstance(value, Mapping) and _renames(old, value):
                old = None
        if value is None and isinstance(old, Mapping) and place in _SECTIONS:
            continue  # a section's name with nothing under it
        if isinstance(old, Mapping) and isinstance(value, Mapping) and not place.startswith("sweep.space."):
            value = merge(old, value, f"{place}.")
        merged[key] = value
    return merged


def _renames(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return "name" in old and "name" in new and str(old["name"]).lower() != str(new["name"]).lower()


def parse_overrides(overrides: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys and their values, from `key=value` texts whose values are YAML."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not key or not equals:
            raise InputError(f"-o {override}: write key=value, such as train.epochs=5")
        is_path = key in _SOURCE_KEYS and not text.startswith(("[", "{", "'", '"'))
        parsed[key] = text if (key in _TEXT_KEYS or is_path) and text != "null" else parse_yaml(text, f"-o {key}")
    return parsed


def apply_overrides(values: Mapping[str, Any], overrides: Iterable[str] | Mapping[str, Any]) -> dict[str, Any]:
    changed = dict(values)
    for key, value in parse_overrides(overrides).items():
        parts = key.split(".")
        if parts[:2] == ["sweep", "space"] and len(parts) > 2:  # a space's keys have dots of their own
            parts = [*parts[:2], ".".join(parts[2:])]
        changed = _with(changed, parts, value, key)
    return changed


def _with(node: Any, parts: list[str], value: Any, key: str) -> Any:
    if not parts:
        return value
    head, rest = parts[0], parts[1:]
    if isinstance(node, list) and head.isdigit():
        if int(head) >= len(node):
            raise InputError(f"{key}: the list has {len(node)} entries, counted from 0")
        return [_with(item, rest, value, key) if at == int(head) else item for at, item in enumerate(node)]
    if isinstance(node, list):
        if len(node) != 1:
            raise InputError(f"{key}: '{head}' follows a list; put the entry's position before it, counting from 0")
        return [_with(node[0], parts, value, key)]
    if isinstance(node, str):  # the short form of a source, or of an optimizer or scheduler
        short = "path" if key.startswith(("data.train.", "data.valid.", "train.init.")) else "name"
        node = {} if key.startswith(("data.valid_chunk.", "options.")) else {short: node}
    children = dict(node) if isinstance(node, Mapping) else {}
    return {**children, head: _with(children.get(head), rest, value, key)}


def resolve_paths(values: Mapping[str, Any], folder: Location) -> dict[str, Any]:
    """`values` with every path made absolute from `folder`. Values of a wrong type are left for the schema."""
    resolved = _change(values, task=lambda task: _reference(task, folder), output=lambda path: _path(path, folder))

    def sources(value: Any) -> Any:
        return resolve_sources(value, folder)

    return _change(
        resolved,
        data=lambda data: _change(data, train=sources, valid=sources, cache=lambda path: _path(path, folder)),
        train=lambda train: _change(train, init=lambda init: _entries(init, "path", _path, folder)),
        hooks=lambda hooks: _entries(hooks, "name", _reference, folder),
        sweep=lambda sweep: _change(sweep, space=lambda space: _space(space, [], folder)),
    )


def _space(node: Any, parts: list[str], folder: Location) -> Any:
    """Each listed value of a search space, resolved as it would be under its own key."""
    if isinstance(node, Mapping):
        return {key: _space(value, [*parts, *str(key).split(".")], folder) for key, value in node.items()}
    if len(parts) < 2 or parts[-1] not in ("grid", "choice") or not isinstance(node, list):
        return node
    keys = [part for part in parts[:-1] if not part.isdigit()]  # an entry of a list resolves like a single one
    wrapped = (reduce(lambda inner, key: {key: inner}, reversed(keys), value) for value in node)
    return [reduce(getitem, keys, resolve_paths(each, folder)) for each in wrapped]


def _change(section: Any, **changes: Any) -> Any:
    if not isinstance(section, Mapping):
        return section
    return {key: changes[key](value) if key in changes else value for key, value in section.items()}


def _entries(value: Any, key: str, resolve: Any, folder: Location) -> Any:
    if isinstance(value, list | tuple):
        return [_entries(entry, key, resolve, folder) for entry in value]
    if isinstance(value, Mapping):
        return _change(value, **{key: lambda item: resolve(item, folder)})
    return resolve(value, folder)


def _path(value: Any, folder: Location) -> Any:
    return str(folder / os.fspath(value)) if value and isinstance(value, str | os.PathLike) else value


def _reference(value: Any, folder: Location) -> Any:
    file, name = split_reference(value) if isinstance(value, str) else (None, "")
    return f"{folder / file}:{name}" if file else value
