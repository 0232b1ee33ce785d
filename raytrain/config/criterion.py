"""A criterion says which score ranks the epochs, and which way."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator

from raytrain.errors import InputError
from raytrain.phase import Phase

_FORM = re.compile(r"(train|valid(?:_\w+)?)\.(.+):\s*(min|max)")


@dataclass(frozen=True)
class Criterion:
    phase: Phase
    stat: str
    """The score's key in history.jsonl. A named set's begins with the set, as `clean.loss`; a task's may have dots."""
    mode: Literal["min", "max"]

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text.strip())
        if match is None or (phase := Phase.of_key(match[1])) is None:
            raise InputError(f"'{text}' is not a criterion; write it like valid.loss:min or valid.acc:max")
        return cls(phase, match[2], "min" if match[3] == "min" else "max")

    def __str__(self) -> str:
        return f"{self.name}:{self.mode}"

    @property
    def name(self) -> str:
        """The score's name in `run.metrics`, such as `valid.loss`."""
        return f"{self.phase.key}.{self.stat}"

    @property
    def variant(self) -> str:
        """Which of an epoch's weights the score describes: "" for the model's own, "ema" for `valid_ema.*`."""
        return self.phase.variant or ""

    def set_and_stat(self, sets: Iterable[str | None]) -> tuple[str | None, str]:
        """Which of the validation sets it is measured on, or None for all together, and its name within that."""
        name, _, stat = self.stat.partition(".")
        return (name, stat) if stat and name in sets else (None, self.stat)


def criteria_of(best: list[str], validated: bool) -> list[Criterion]:
    """Those of `checkpoint.best`, or the default."""
    return [Criterion.parse(text) for text in dict.fromkeys(best or [f"{'valid' if validated else 'train'}.loss:min"])]


def _as_text(value: Any) -> Any:
    """With a space after its colon, a criterion is a mapping to YAML."""
    if not isinstance(value, dict):
        return value
    if len(value) != 1:
        raise ValueError("should be a criterion such as valid.loss:min, or for checkpoint.best a list of them")
    ((name, mode),) = value.items()
    return f"{name}:{mode}"


CriterionText = Annotated[str, BeforeValidator(_as_text), AfterValidator(lambda text: str(Criterion.parse(text)))]
