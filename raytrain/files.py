"""One type for local paths and for the URIs that `pyarrow.fs` opens."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from raytrain.errors import InputError

if TYPE_CHECKING:
    import pyarrow.fs

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_uri(path: str) -> bool:
    return _URI.match(path) is not None


@dataclass(frozen=True)
class Location:
    """A file or folder. A URI's query (`?endpoint_override=...`) stays with everything derived from it.

    >>> str(Location.of("s3://bucket/exp?region=eu-west-1") / "config.yaml")
    's3://bucket/exp/config.yaml?region=eu-west-1'
    """

    path: str  # absolute on a local disk; from the authority on in a URI
    scheme: str = ""
    query: str = ""

    @classmethod
    def of(cls, where: str | os.PathLike[str] | Location) -> Location:
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        if not is_uri(text):
            return cls(os.path.abspath(os.path.expanduser(text)))
        scheme, rest = text.split("://", 1)
        if scheme == "file":
            return cls(os.path.abspath(unquote(urlsplit(text).path)))
        path, mark, query = rest.rpartition("?")
        if not mark or "=" not in query:  # a question mark may also be a glob's
            path, query = rest, ""
        authority, _, key = path.partition("/")
        return cls(posixpath.normpath(f"{authority}/{unquote(key)}"), scheme, query)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        authority, slash, key = self.path.partition("/")
        key = re.sub(r"[%?]", lambda match: quote(match[0]), key)
        return f"{self.scheme}://{authority}{slash}{key}" + (f"?{self.query}" if self.query else "")

    def __truediv__(self, name: str) -> Location:
        """`name` inside this folder; a URI, or an absolute path, stands for itself."""
        if is_uri(name) or name.startswith(("/", "~/")):
            return Location.of(name)
        return Location(posixpath.normpath(posixpath.join(self.path, name)), self.scheme, self.query)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self.path), self.scheme, self.query)

    def arrow(self) -> tuple[pyarrow.fs.FileSystem, str]:
        """The file system, and this location's path in it."""
        if self.is_local:
            return _filesystem("file:///", os.getpid())[0], self.path
        authority, _, key = self.path.partition("/")
        filesystem, root = _filesystem(str(Location(f"{authority}/", self.scheme, self.query)), os.getpid())
        return filesystem, posixpath.join(root, key) if key else root

    def info(self) -> pyarrow.fs.FileInfo:
        filesystem, path = self.arrow()
        return filesystem.get_file_info(path)

    def exists(self) -> bool:
        return os.path.exists(self.path) if self.is_local else self.info().type.name != "NotFound"

    def is_dir(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self.info().type.name == "Directory"

    def names(self) -> list[str]:
        """What this folder holds, sorted; nothing if it does not exist."""
        if self.is_local:
            return sorted(os.listdir(self.path)) if os.path.isdir(self.path) else []
        from pyarrow.fs import FileSelector

        filesystem, path = self.arrow()
        return sorted(info.base_name for info in filesystem.get_file_info(FileSelector(path, allow_not_found=True)))

    def open(self) -> Any:
        """A seekable binary file for reading."""
        if self.is_local:
            return open(self.path, "rb")
        filesystem, path = self.arrow()
        return filesystem.open_input_file(path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()


@lru_cache(maxsize=64)
def _filesystem(root: str, pid: int) -> tuple[pyarrow.fs.FileSystem, str]:
    """Connections are kept, one set for each process: a forked child must not use its parent's."""
    import pyarrow.fs

    try:
        return pyarrow.fs.FileSystem.from_uri(root)
    except (ValueError, OSError) as error:
        raise InputError(f"cannot open storage at {root}: {error}") from None
