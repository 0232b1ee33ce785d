"""The schema's findings, as lines that name the place, the key and the cure."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain.config.section import Section, sections_in
from raytrain.config.translation import OVERRIDES, Layer
from raytrain.errors import suggest

MAX_LINES = 10
# Where pydantic's words are Python's, not YAML's.
_WANTED = {
    "model_type": "should be a mapping",
    "dict_type": "should be a mapping",
    "tuple_type": "should be a list",
}


def explain(error: ValidationError, schema: type[Section], where: str, layers: Sequence[Layer] = ()) -> str:
    """Each line begins with the layer that gave its key, or else with `where`."""
    found: dict[str, list[str]] = {}
    places: dict[str, str] = {}
    for problem in error.errors():
        key, section = _follow(schema, problem["loc"], last_is_key=problem["type"] == "extra_forbidden")
        found.setdefault(key, []).append(_describe(problem, key, section, schema))
        places[key] = _place(problem, key, layers) or where
    # A value that fits no member of a union is reported once for each; the deepest finding is the one that helps.
    deepest = [key for key in found if not any(other.startswith(f"{key}.") for other in found)]
    lines = [_line(places[key], key, _either(found[key])) for key in deepest]
    more = [f"and {len(lines) - MAX_LINES} more"] if len(lines) > MAX_LINES else []
    return "\n".join([*lines[:MAX_LINES], *more])


def _line(place: str, key: str, text: str) -> str:
    if not key:
        return f"{place}: {text}"
    return f"{place} {key}: {text}" if place == OVERRIDES else f"{place}: {key}: {text}"


def _place(problem: ErrorDetails, key: str, layers: Sequence[Layer]) -> str:
    """The last layer that gave the key. Where a section's keys disagree, it may be any that gave one of them."""
    parts = [part for part in key.split(".") if part and not part.isdigit()]
    names = [layer.name for layer in layers if _gives(layer.values, parts)]
    disagree = problem["type"] == "value_error" and isinstance(problem["input"], Mapping)
    return " and ".join(names if disagree else names[-1:])


def _gives(value: Any, parts: list[str]) -> bool:
    """Whether `value` has a say in the key, in any entry of the lists on the way."""
    if not parts:
        return True
    if isinstance(value, list | tuple):
        return any(_gives(entry, parts) for entry in value)
    if isinstance(value, Mapping):  # an override names an entry by its position
        return any(
            _gives(inner, parts[1:]) if name == parts[0] else str(name).isdigit() and _gives(inner, parts)
            for name, inner in value.items()
        )
    return value is not None  # a short form, such as an optimizer's name


def _follow(
    schema: type[Section], location: tuple[int | str, ...], last_is_key: bool
) -> tuple[str, type[Section] | None]:
    """The dotted key of a finding, without pydantic's names for union members, and the section that it is in."""
    parts: list[str] = []
    section: type[Section] | None = schema
    for at, part in enumerate(location):
        if isinstance(part, int) or (last_is_key and at == len(location) - 1):
            parts.append(str(part))
        elif section is not None and part in section.model_fields:
            parts.append(part)
            section = next(sections_in(section.model_fields[part].annotation), None)
    return ".".join(parts), section


def _describe(problem: ErrorDetails, key: str, section: type[Section] | None, schema: type[Section]) -> str:
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "extra_forbidden" and section is not None:
        return f"unknown key; {_nearest(str(problem['loc'][-1]), key, section, schema)}"
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    wanted = _WANTED.get(problem["type"]) or re.sub(r"^Input |, (unable to|got a) .*", "", problem["msg"])
    return f"{wanted}, not {repr(problem['input'])[:80]}"


def _nearest(name: str, key: str, section: type[Section], schema: type[Section]) -> str:
    """The nearest key of this section; failing that, a key that was put in the wrong section."""
    everywhere = list(_keys(schema))
    elsewhere = [each for each in everywhere if each == name or each.endswith(f".{name}")]
    near = difflib.get_close_matches(name.lower(), section.model_fields, n=1, cutoff=0.8 if elsewhere else 0.6)
    if near:
        return f"did you mean '{key.removesuffix(name)}{near[0]}'?"
    if elsewhere:
        return f"did you mean '{elsewhere[0]}'" + (", written as nested sections?" if elsewhere[0] == name else "?")
    return suggest(name, section.model_fields)


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            yield from _keys(inner, f"{prefix}{name}.")


def _either(descriptions: list[str]) -> str:
    """One line from the complaints of a union's members."""
    specific = [text for text in descriptions if not text.startswith("should")]
    if specific or len(descriptions) == 1:
        return (specific or descriptions)[0]
    wanted = dict.fromkeys(text.rpartition(", not ")[0].removeprefix("should be ") for text in descriptions)
    return f"should be {' or '.join(wanted)}, not {descriptions[0].rpartition(', not ')[2]}"
