"""One driver a run: a kernel lock where the storage has them, else a lease that a heartbeat renews."""

import errno
import fcntl
import json
import os
import random
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from raytrain.errors import InputError, RunError
from raytrain.files import Location
from raytrain.store.atomic import remove, write_atomic
from raytrain.store.owner import is_alive, this_process

LOCK = ".lock"
HEARTBEAT_SECONDS = 10.0
LEASE_SECONDS = 60.0
_LEASE = re.compile(r"\.lock\.([0-9a-f]{8}-[0-9]+-[0-9]+)\.[0-9a-f]{8}")
_held: set[int] = set()


def is_lock(name: str) -> bool:
    return name == LOCK or _LEASE.fullmatch(name) is not None


@contextmanager
def hold(root: Location) -> Iterator[None]:
    """Be the only driver of `root`, or raise an InputError that names the other."""
    with ExitStack() as stack:
        try:
            if not (root.is_local and stack.enter_context(_kernel_lock(root))):
                stack.enter_context(_lease(root))
        except (OSError, RunError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot use {root} as a run folder: {reason}; choose another output") from None
        yield


@contextmanager
def _kernel_lock(root: Location) -> Iterator[bool]:
    """Yields False on a file system without `flock`."""
    path, created = (root / LOCK).path, not root.exists()
    descriptor = _take(root, path)
    try:
        if descriptor is not None:
            with suppress(OSError):  # only for the other driver's message; a full disk is reported by the next write
                os.ftruncate(descriptor, 0)
                os.write(descriptor, _holder(root))
        yield descriptor is not None
    finally:
        if descriptor is None or descriptor in _held:  # not in a forked child
            with suppress(OSError):
                os.unlink(path)
                if created:
                    os.rmdir(root.path)  # succeeds only if the run wrote nothing
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _take(root: Location, path: str) -> int | None:
    while True:
        os.makedirs(root.path, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                _held.add(descriptor)
                return descriptor
        except FileNotFoundError:
            pass  # the holder left between our open and our lock, and took the file with it
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                raise _refusal(root, _read(root / LOCK)) from None
            return None
        os.close(descriptor)


def _drop_in_child() -> None:
    """A forked child shares its parent's lock, and would keep it after the parent's death."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_in_child)


@contextmanager
def _lease(root: Location) -> Iterator[None]:
    """Each driver writes a file of its own and then looks for others, so of two at most one sees itself alone."""
    mine, pid = root / f"{LOCK}.{this_process()}.{secrets.token_hex(4)}", os.getpid()
    for last_try in (False, False, True):  # two that start together see each other, and both step back
        _renew(mine)
        rival = _rival(mine)
        if rival is None:
            break
        remove(mine)
        if last_try:
            raise _refusal(root, _read(rival), f" If it died, its lock lapses within {LEASE_SECONDS:.0f} s.")
        time.sleep(random.SystemRandom().uniform(0, 0.2))
    done = threading.Event()
    heart = threading.Thread(target=_beat, args=(mine, done), name="raytrain-lease", daemon=True)
    heart.start()
    try:
        yield
    finally:
        if os.getpid() == pid:
            done.set()
            heart.join()
            with suppress(RunError):
                remove(mine)


def _renew(mine: Location) -> None:
    write_atomic(mine, lambda file: file.write(_holder(mine.parent)))


def _rival(mine: Location) -> Location | None:
    """A live lease other than ours. Dead ones are deleted on the way."""
    root = mine.parent
    now = mine.info().mtime_ns or 0  # the storage's clock, as the machines' clocks may disagree
    for name in root.names():
        match = _LEASE.fullmatch(name)
        if match is None or name == mine.name:
            continue
        lease, alive = root / name, is_alive(match[1])
        if alive is not None or not root.is_local:  # other machines may mount the same folder elsewhere
            place = _read(lease).get("folder", _place(root))
            alive = alive if place == _place(root) else False  # it came along with a copy of the folder
        if alive is None:
            alive = now - (lease.info().mtime_ns or 0) < LEASE_SECONDS * 1e9
        if alive:
            return lease
        remove(lease)
    return None


def _beat(mine: Location, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError, RunError):  # the next beat tries again
            leases = [name for name in mine.parent.names() if _LEASE.fullmatch(name)]
            if leases and mine.name not in leases:
                # We were suspended or cut off, and another driver has the run. Even a last save would harm it.
                print(f"error: another driver has taken over {mine.parent}; this one stops", file=sys.stderr)
                sys.stderr.flush()
                os._exit(1)
            _renew(mine)


def _place(root: Location) -> str:
    if root.is_local:
        return os.path.realpath(root.path)
    authority, _, key = root.path.partition("/")
    return f"{authority.rpartition('@')[2]}/{key}"  # without the keys that a URI may carry


def _holder(root: Location) -> bytes:
    return json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "folder": _place(root)}).encode()


def _read(location: Location) -> dict[str, object]:
    try:
        return dict(json.loads(location.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _refusal(root: Location, holder: dict[str, object], more: str = "") -> InputError:
    who = f" (process {holder['pid']} on {holder.get('host')})" if "pid" in holder else ""
    return InputError(
        f"{root} is locked: another driver{who} is already training it. Wait for it, stop it, or choose another "
        f"output.{more}"
    )
