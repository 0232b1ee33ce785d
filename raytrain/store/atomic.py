"""Changes to storage that happen whole or not at all, whenever the process dies."""

import errno
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from raytrain.errors import RunError
from raytrain.files import Location
from raytrain.store.process_id import is_alive, this_process
from raytrain.store.upload import SHOWN_WHOLE, upload

BLOCK_BYTES = 1 << 22
ABANDONED_SECONDS = 3600  # after this long, another machine's untouched temporary file counts as abandoned
_TEMPORARY = re.compile(r"\..*\.([0-9a-f]{8}-[0-9]+-[0-9]+)\.[0-9a-f]{8}\.tmp", re.DOTALL)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES)


@contextmanager
def open_atomic(location: Location) -> Iterator[BinaryIO]:
    """A file that replaces `location` if the block ends well. From then on it survives a power cut."""
    with _replacing(location) as temporary, open(temporary.path, "xb") as file:
        yield file


def write_atomic(location: Location, write: Callable[[BinaryIO], object]) -> None:
    with open_atomic(location) as file:
        write(file)


def write_atomic_by_path(location: Location, write: Callable[[str], object]) -> None:
    """Like `write_atomic`, for a library that takes a path, and makes private temporary files beside it."""
    with _replacing(location, own_folder=True) as temporary:
        write(temporary.path)
        os.chmod(temporary.path, os.stat(temporary.parent.path).st_mode & 0o666)  # as the umask has it


def copy(source: Location, target: Location) -> None:
    if source.scheme in SHOWN_WHOLE and (source.scheme, source.query) == (target.scheme, target.query):
        filesystem, path = source.arrow()
        with suppress(OSError):  # the server copies, but only up to 5 GB on S3
            filesystem.copy_file(path, target.arrow()[1])
            return
    with storage_errors(target), source.open() as reader:
        write_atomic(target, lambda file: shutil.copyfileobj(reader, file, BLOCK_BYTES))


def duplicate(source: Location, target: Location) -> None:
    """`copy`, for a file that is replaced and never changed in place. On a disk it is a hard link, or the same link."""
    if source.is_local:
        temporary = _temporary_beside(target)
        with suppress(OSError):
            _make_folder(target.parent)
            if os.path.islink(source.path) and "/" not in os.readlink(source.path):
                os.symlink(os.readlink(source.path), temporary.path)
            else:
                os.link(os.path.realpath(source.path), temporary.path)
            _replace(temporary, target)
            remove(temporary)  # a rename leaves both names if they are the same file already
            return
    copy(source, target)


def move(source: Location, target: Location) -> None:
    if source.is_local:
        with storage_errors(target), suppress(FileNotFoundError):
            try:
                _replace(source, target)
                return
            except OSError as error:
                if error.errno != errno.EXDEV:  # such as a checkpoints/ that links to another disk
                    raise
    copy(source, target)
    remove(source)


def symlink(target: str, location: Location) -> bool:
    """Point `location` at `target`, a name in the same folder. False where the storage has no links."""
    if not location.is_local:
        return False
    with suppress(OSError):
        if os.readlink(location.path) == target:
            return True
    temporary = _temporary_beside(location)
    try:
        os.symlink(target, temporary.path)
    except (OSError, NotImplementedError):
        return False
    with storage_errors(location):
        _replace(temporary, location)
    return True


def remove(location: Location) -> None:
    """Delete a file, a link (not what it points at) or a whole folder. It need not exist."""
    with storage_errors(location, "delete"), suppress(FileNotFoundError):
        if not location.is_local:
            filesystem, path = location.arrow()
            (filesystem.delete_dir if location.is_dir() else filesystem.delete_file)(path)
        elif location.is_dir() and not os.path.islink(location.path):
            # NFS keeps a stand-in for a deleted file that is still mapped; the folder then goes at a later try.
            shutil.rmtree(location.path, ignore_errors=True)
        else:
            os.unlink(location.path)


@contextmanager
def scratch_folder() -> Iterator[Location]:
    """A private folder on this machine. If this process is killed, the next one that makes one removes it."""
    folder = _temporary_beside(Location.of(tempfile.gettempdir()) / "raytrain-download")
    with storage_errors(folder):
        remove_abandoned(folder.parent)
        os.mkdir(folder.path, 0o700)
    try:
        yield folder
    finally:
        remove(folder)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


def remove_abandoned(folder: Location) -> None:
    """Delete the temporary files of writers that died, but not those of, say, an `average` that is under way."""
    for name in folder.names():
        if match := _TEMPORARY.fullmatch(name):
            alive = is_alive(match[1])
            if alive is None:
                alive = time.time() - ((folder / name).info().mtime_ns or 0) / 1e9 < ABANDONED_SECONDS
            if not alive:
                remove(folder / name)


@contextmanager
def storage_errors(location: Location, verb: str = "write") -> Iterator[None]:
    """Turn the storage's failures into a RunError that names the file."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        if type(error) is RuntimeError:  # torch.save hides a failed write behind an error of its own
            cause = error.__context__
        if not isinstance(cause, OSError):
            raise
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(
                f"cannot {verb} {location}: the disk is full ({os.strerror(cause.errno)}). What was saved before is "
                "whole; free some space and run the same command again"
            ) from None
        raise RunError(f"cannot {verb} {location}: {cause.strerror or cause}") from None


def _temporary_beside(location: Location) -> Location:
    stem = location.name.encode(errors="ignore")[:180].decode(errors="ignore")
    return location.parent / f".{stem}.{this_process()}.{secrets.token_hex(4)}.tmp"


@contextmanager
def _replacing(location: Location, own_folder: bool = False) -> Iterator[Location]:
    """A local file to write, which then takes the place of `location`."""
    local = location if location.is_local else Location.of(tempfile.gettempdir()) / "raytrain-upload"
    temporary = scratch = _temporary_beside(local)
    with storage_errors(location):
        try:
            with storage_errors(local):
                _make_folder(local.parent)
                if own_folder or not location.is_local:
                    os.mkdir(scratch.path, 0o777 if location.is_local else 0o700)
                    temporary = scratch / "file"
                yield temporary
            if location.is_local:
                _sync(temporary)
                _replace(temporary, location)
            else:
                upload(temporary, location, _temporary_beside(location))
                remove_abandoned(local.parent)
        finally:
            with suppress(RunError):
                remove(scratch)


def _make_folder(folder: Location) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        os.makedirs(folder.path, exist_ok=True)
        _sync(folder.parent)


def _replace(source: Location, target: Location) -> None:
    os.replace(source.path, target.path)
    _sync(target.parent)


def _sync(location: Location) -> None:
    try:
        descriptor = os.open(location.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # no fsync, or a folder that we may write to but not list
            raise
