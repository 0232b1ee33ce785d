"""From a file or a mapping, in any layout and with any base files, to the native schema's values."""

from collections.abc import Iterable, Mapping
from typing import Any

from raytrain.config.values import apply_overrides, merge, resolve_paths
from raytrain.config.yaml_text import MAX_BYTES, parse_yaml
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.text import decode_text

Overrides = Iterable[str] | Mapping[str, Any]
MAX_BASES = 16


def read_config(file: Location, overrides: Overrides = (), chain: tuple[Location, ...] = ()) -> dict[str, Any]:
    """`chain` holds the files that inherit from this one."""
    if file in chain or len(chain) > MAX_BASES:
        names = " -> ".join(each.name for each in (*chain, file))
        raise InputError(f"base files go in a circle, or more than {MAX_BASES} deep: {names}")
    return native_values(read_mapping(file), file.parent, overrides, (*chain, file))


def native_values(
    values: Mapping[str, Any], folder: Location, overrides: Overrides = (), chain: tuple[Location, ...] = ()
) -> dict[str, Any]:
    """Paths in `values` are relative to `folder`. Those in `overrides` are left for the working directory."""
    own = resolve_paths(values, folder)
    base = own.pop("base", None)
    if base is not None:
        if not isinstance(base, str):
            raise InputError("base: must be the path of one config file")
        own = merge(read_config(folder / base, (), chain), own)
    return apply_overrides(own, overrides)


def read_mapping(file: Location) -> dict[str, Any]:
    if not file.exists():
        raise InputError(f"config '{file.name}' not found (looked in {file.parent})")
    if file.is_dir():
        raise InputError(f"{file} is a folder; give a config file")
    try:
        with file.open() as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{file.name}: a config may be {MAX_BYTES >> 20} MiB at most")
    values = parse_yaml(decode_text(raw, file.name), file.name)
    if not isinstance(values, dict):
        raise InputError(f"{file.name}: a config is a mapping with the keys task, output and data")
    return values
