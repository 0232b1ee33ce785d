"""The `data.chunk` section."""

from typing import Annotated, Literal

from pydantic import Field

from raytrain.config.section import OneOrMany, Positive, Section


class ChunkConfig(Section):
    length: Positive | str | list[Positive | str]
    """A width, a list such as `3000,4000`, an inclusive range such as `3000-4000`, or seconds such as `0.5s`."""
    shift_ratio: Annotated[float, Field(gt=0)] = 0.5
    """The hop between a record's chunks, as a share of the width."""
    short: Literal["drop", "pad"] = "drop"
    """What to do with a record that is shorter than every width."""
    whole: Annotated[list[str], OneOrMany] = []
    """Sequence fields that are not cut."""
    hops: dict[str, Positive] = {}
    """Fields at a lower frame rate, with the samples per frame: `{labels: 160}`."""
