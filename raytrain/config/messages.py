"""The schema's findings, as lines that name the key and the cure."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from raytrain.errors import suggest

MAX_LINES = 10


def explain(error: ValidationError, schema: type[BaseModel], where: str) -> str:
    found: dict[str, list[str]] = {}
    for problem in error.errors():
        key, section = _follow(schema, problem["loc"], last_is_key=problem["type"] == "extra_forbidden")
        found.setdefault(key, []).append(_describe(problem, key, section, schema))
    # A value that fits no member of a union is reported once for each; the deepest finding is the one that helps.
    deepest = [key for key in found if not any(other.startswith(f"{key}.") for other in found)]
    lines = [f"{where}: {key}{': ' if key else ''}{_either(found[key])}" for key in deepest]
    more = [f"and {len(lines) - MAX_LINES} more"] if len(lines) > MAX_LINES else []
    return "\n".join([*lines[:MAX_LINES], *more])


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The sections that a key of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _follow(
    schema: type[BaseModel], location: tuple[int | str, ...], last_is_key: bool
) -> tuple[str, type[BaseModel] | None]:
    """The dotted key of a finding, without pydantic's names for union members, and the section that it is in."""
    parts: list[str] = []
    section: type[BaseModel] | None = schema
    for at, part in enumerate(location):
        if isinstance(part, int) or (last_is_key and at == len(location) - 1):
            parts.append(str(part))
        elif section is not None and part in section.model_fields:
            parts.append(part)
            section = next(sections_in(section.model_fields[part].annotation), None)
    return ".".join(parts), section


def _describe(problem: Any, key: str, section: type[BaseModel] | None, schema: type[BaseModel]) -> str:
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "extra_forbidden" and section is not None:
        return f"unknown key; {_nearest(str(problem['loc'][-1]), key, section, schema)}"
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    wanted = "should be a mapping" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    return f"{wanted.partition(', unable to')[0]}, not {repr(problem['input'])[:80]}"


def _nearest(name: str, key: str, section: type[BaseModel], schema: type[BaseModel]) -> str:
    """The nearest key of this section; failing that, a key that was put in the wrong section."""
    everywhere = list(_keys(schema))
    elsewhere = [each for each in everywhere if each == name or each.endswith(f".{name}")]
    near = difflib.get_close_matches(name.lower(), section.model_fields, n=1, cutoff=0.8 if elsewhere else 0.6)
    if near:
        return f"did you mean '{key.removesuffix(name)}{near[0]}'?"
    if elsewhere:
        return f"did you mean '{elsewhere[0]}'" + (", written as nested sections?" if elsewhere[0] == name else "?")
    return suggest(name, section.model_fields)


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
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
