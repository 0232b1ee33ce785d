"""Changes to storage that happen whole or not at all, whenever the process dies."""

import errno
import mmap
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from raytrain.errors import RunError
from raytrain.files import Location
from raytrain.store.owner import is_alive, this_process

BLOCK_BYTES = 1 << 22
ABANDONED_SECONDS = 3600  # after this long, another machine's untouched temporary file is taken for litter
RETRY_SECONDS = (1.0, 4.0, 15.0)  # an object store's bad moment should not end a long run
_FINAL = re.compile("ACCESS_DENIED|NO_SUCH_BUCKET|ACCESS_KEY|SIGNATURE|PERMISSION_DENIED")
_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "abfss")  # an upload shows only once it is complete
_TEMPORARY = re.compile(r"\..*\.([0-9a-f]{8}-[0-9]+-[0-9]+)\.[0-9a-f]{8}\.tmp", re.DOTALL)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES)


def write_atomic(location: Location, write: Callable[[BinaryIO], object]) -> None:
    """Replace `location` with what `write` writes. Once this returns, the file survives a power cut."""
    with storage_errors(location):
        if location.is_local:
            _write_local(location, write)
        else:
            _upload(location, write)


def copy(source: Location, target: Location) -> None:
    if source.scheme in _OBJECT_STORES and (source.scheme, source.query) == (target.scheme, target.query):
        filesystem, path = source.arrow()
        with suppress(OSError):  # the server copies, but only up to 5 GB on S3
            filesystem.copy_file(path, target.arrow()[1])
            return
    with storage_errors(target), source.open() as reader:
        write_atomic(target, lambda file: shutil.copyfileobj(reader, file, BLOCK_BYTES))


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


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


def remove_litter(folder: Location) -> None:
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


def _write_local(location: Location, write: Callable[[BinaryIO], object]) -> None:
    _make_folder(location.parent)
    temporary = _temporary_beside(location)
    try:
        with open(temporary.path, "xb") as file:
            write(file)
            file.flush()
            _sync(file.fileno())
        _replace(temporary, location)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary.path)
        raise


def _upload(location: Location, write: Callable[[BinaryIO], object]) -> None:
    # Arrow completes an upload whenever its stream closes, also after an exception. So the content is finished in a
    # local file first, and handed over in one call.
    filesystem, path = location.arrow()
    direct = location.scheme in _OBJECT_STORES
    first = path if direct else _temporary_beside(location).arrow()[1]
    with tempfile.TemporaryFile() as file:
        with storage_errors(Location.of(tempfile.gettempdir()), f"prepare {location.name} in"):
            write(file)
            file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
        if not direct:
            filesystem.create_dir(location.parent.arrow()[1])
        for pause in (*RETRY_SECONDS, None):
            try:
                _send(filesystem, first, content)
                break
            except OSError as error:
                if pause is None or _FINAL.search(str(error)):
                    raise
                time.sleep(pause)
    if not direct:
        filesystem.move(first, path)


def _send(filesystem: Any, path: str, content: Any) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(content)


def _make_folder(folder: Location) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        os.makedirs(folder.path, exist_ok=True)
        _sync_folder(folder.parent)


def _replace(source: Location, target: Location) -> None:
    os.replace(source.path, target.path)
    _sync_folder(target.parent)


def _sync_folder(folder: Location) -> None:
    with suppress(PermissionError):  # a folder that we may write to but not list
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
