"""Which kind of source a path or an object is."""

from typing import Any

from raytrain.config.source import Source
from raytrain.data.listing import Origin
from raytrain.data.sources import folders, objects, packed, tables
from raytrain.data.sources.finding import find_files, suffix_of
from raytrain.errors import InputError
from raytrain.files import Location

# In a folder that holds several kinds of file, the first kind here is the data.
_BY_SUFFIX: list[tuple[tuple[str, ...], Any]] = [
    (tables.SUFFIXES, tables.origin),
    (folders.AUDIO_SUFFIXES, folders.audio_origin),
    (("npy",), folders.array_origin),
    (folders.TEXT_SUFFIXES, folders.text_origin),
]


def find_origin(source: Source) -> Origin:
    if not isinstance(source.path, str):
        return objects.origin(source.path)
    location = Location.of(source.path)
    if (location / packed.MARKER).exists():
        return packed.origin(location)
    files = find_files(location)
    for suffixes, origin in _BY_SUFFIX:
        if chosen := [file for file in files if suffix_of(file) in suffixes]:
            return origin(str(location), chosen)
    raise InputError(f"{location}: no data here that raytrain reads")
