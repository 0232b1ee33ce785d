"""A criterion says which score ranks the epochs, and which way."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator

from raytrain.errors import InputError

_FORM = re.compile(r"(train|valid(?:_\w+)?)\.(.+):\s*(min|max)")


@dataclass(frozen=True)
class Criterion:
    phase: str  # a key of a history line: train, valid, or valid_<variant> for weights such as the EMA's
    stat: str
    mode: Literal["min", "max"]

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text.strip())
        if match is None:
            raise InputError(f"'{text}' is not a criterion; write it like valid.loss:min or valid.acc:max")
        return cls(match[1], match[2], "min" if match[3] == "min" else "max")

    def __str__(self) -> str:
        return f"{self.name}:{self.mode}"

    @property
    def name(self) -> str:
        """The score's name in `run.metrics`, such as `valid.loss`."""
        return f"{self.phase}.{self.stat}"

    @property
    def variant(self) -> str:
        """Which of an epoch's weights the score describes: "" for the model's own, "ema" for `valid_ema.*`."""
        return self.phase.partition("_")[2]


CriterionText = Annotated[str, AfterValidator(lambda text: str(Criterion.parse(text)))]
