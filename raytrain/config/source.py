"""One entry of `data.train` or `data.valid`."""

import os
from typing import Annotated, Any

from pydantic import Field

from raytrain.config.section import Section
from raytrain.files import Location


class Source(Section):
    path: Any
    """A file, folder or glob, a list of ESPnet `path,name,type` triples, or in Python a table or dataset."""
    ids: str | None = None
    """A regular expression; only records whose id it matches somewhere are used."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """This corpus's share of an epoch, relative to the others'. Absent: every record once."""


def as_sources(value: Any) -> Any:
    """The long form of `data.train`: a list of mappings."""
    if value is None:
        return []
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry if isinstance(entry, dict | Source) else {"path": entry} for entry in entries]


def resolve_sources(value: Any, folder: Location) -> Any:
    """`value`, in any form of `data.train`, with its paths made absolute from `folder`."""
    if isinstance(value, str | os.PathLike):
        return str(folder / os.fspath(value))
    if isinstance(value, list | tuple):
        return [resolve_sources(entry, folder) for entry in value]
    if isinstance(value, dict) and "path" in value:
        return {**value, "path": resolve_sources(value["path"], folder)}
    return value
