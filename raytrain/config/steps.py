"""Ranges of a run's steps, such as `1200-1300`. Steps count from 1, and both ends are included."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def _ends(value: Any) -> tuple[int, int]:
    match = _RANGE.fullmatch(str(value)) if isinstance(value, str | int) else None
    if match is None:
        raise ValueError(f"should be a step such as 1200, or a range such as 1200-1300, not {value!r}")
    first, last = int(match[1]), int(match[2] or match[1])
    if first < 1:
        raise ValueError(f"steps count from 1, so {value!r} cannot begin at 0")
    if last < first:
        raise ValueError(f"{value!r} ends before it begins; write {last}-{first}")
    return first, last


def range_text(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


StepRange = Annotated[
    str, BeforeValidator(lambda value: range_text(*_ends(value))), WithJsonSchema({"type": ["string", "integer"]})
]


class StepSet:
    """The steps of some ranges, which may overlap and come in any order.

    >>> list(StepSet(["5-6", "3-4", "9"]).gaps(1, 10))
    [(1, 2), (7, 8), (10, 10)]
    """

    def __init__(self, ranges: Iterable[str]) -> None:
        self._firsts: list[int] = []
        self._lasts: list[int] = []
        for first, last in sorted(map(_ends, ranges)):
            if self._lasts and first <= self._lasts[-1] + 1:
                self._lasts[-1] = max(last, self._lasts[-1])
            else:
                self._firsts.append(first)
                self._lasts.append(last)

    def __contains__(self, step: int) -> bool:
        return any(self.ranges(step, step))

    def ranges(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The ends of each run of steps from `first` to `last` that are in the set."""
        for at in range(bisect_left(self._lasts, first), len(self._lasts)):
            if max(self._firsts[at], first) > last:
                return
            yield max(self._firsts[at], first), min(self._lasts[at], last)

    def gaps(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The ends of each run of steps from `first` to `last` that are not."""
        for begins, ends in self.ranges(first, last):
            if first < begins:
                yield first, begins - 1
            first = ends + 1
        if first <= last:
            yield first, last
