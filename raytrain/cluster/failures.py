"""Telling a user's error, a lost process and a stuck worker apart. Imports no Ray."""

from __future__ import annotations

import os
import re
import traceback
from dataclasses import dataclass, field
from typing import Literal

from raytrain.cluster.messages import Pulse
from raytrain.errors import InputError, RunError

# Imports and the first read can take longer than any step, so a short `stuck_seconds` does not apply to them.
START_SECONDS = 180.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Failure:
    """An exception as text, since the driver may be unable to unpickle the thing itself."""

    kind: Literal["input", "run", "user", "peer"]
    text: str
    place: str = ""

    @classmethod
    def of(cls, error: BaseException, place: str = "") -> Failure:
        if isinstance(error, Relayed):
            return error.failure
        names = {kind.__name__ for kind in type(error).__mro__}  # by name, since a data task has no torch
        if names & {"PeerLost", "DistNetworkError", "DistStoreError"} or "gloo/transport" in str(error):
            return cls("peer", first_line(error), place)
        if isinstance(error, InputError | RunError):
            return cls("input" if isinstance(error, InputError) else "run", str(error), place)
        return cls("user", users_traceback(error), place)

    def error(self, rank: int | None = None) -> Exception:
        if self.kind == "input":
            return InputError(self.text)
        if self.kind == "run":
            return RunError(self.text)
        if rank is None:
            return RunError(f"{self.place} failed:\n{self.text}")
        return RunError(f"worker {rank} failed{self.place and f' in {self.place}'}:\n{self.text}")


class Relayed(RunError):
    """Raises on a worker what one of its data tasks met."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


def first_line(error: BaseException) -> str:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    return plain.splitlines()[0][:300] if plain else type(error).__name__


def users_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on. One that has no such frame is raytrain's fault, and stays whole."""
    report = traceback.TracebackException.from_exception(error)
    report.stack = users_frames(report.stack)
    return "".join(report.format()).rstrip()


def users_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    libraries = (_PACKAGE, os.path.dirname(os.__file__), "<frozen")
    for number, frame in enumerate(stack):
        if not frame.filename.startswith(libraries) and "-packages" + os.sep not in frame.filename:
            return traceback.StackSummary.from_list(stack[number:])
    return stack


@dataclass
class Watch:
    """Finds the worker that holds up the rest."""

    seconds: float
    _pulses: dict[int, Pulse] = field(default_factory=dict)
    _moved: dict[int, float] = field(default_factory=dict)
    _heard: dict[int, float] = field(default_factory=dict)

    def hear(self, rank: int, pulse: Pulse, now: float) -> None:
        last = self._pulses.get(rank)
        if last is None or (last.beats, last.starting) != (pulse.beats, pulse.starting):
            self._moved[rank] = now
        self._pulses[rank], self._heard[rank] = pulse, now

    def forget(self, rank: int) -> None:
        self._pulses.pop(rank, None)

    def verdict(self, now: float) -> str | None:
        """What to tell the user once no worker has got on for too long."""
        pulses = self._pulses
        limit = max(self.seconds, START_SECONDS) if any(pulse.starting for pulse in pulses.values()) else self.seconds
        if not pulses or any(now - self._moved[rank] < limit for rank in pulses):
            return None
        cure = "if it may really take that long, raise cluster.stuck_seconds"
        if silent := [rank for rank in pulses if now - self._heard[rank] > max(limit / 2, 3)]:
            return f"worker {min(silent)} is stuck: it has not answered for {limit:g} s; {cure}"
        busy = [rank for rank, pulse in pulses.items() if not pulse.waiting]
        rank = min(busy or pulses, key=lambda rank: (not pulses[rank].reading, pulses[rank].beats, rank))
        if pulses[rank].reading:
            return f"worker {rank} is stuck: its data tasks have given it no batch for {limit:g} s; {cure}"
        others = "" if busy else ", and every worker waits for another"
        where = f". It is at\n{pulses[rank].stack.rstrip()}" if pulses[rank].stack else ""
        return f"worker {rank} is stuck: it has made no progress for {limit:g} s{others}; {cure}{where}"
