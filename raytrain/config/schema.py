"""The whole config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, ValidationError, WithJsonSchema, field_validator, model_validator

from raytrain.config.cluster import ClusterConfig
from raytrain.config.criterion import Criterion, criteria_of
from raytrain.config.data import DataConfig
from raytrain.config.limits import check_given, check_values
from raytrain.config.loading import Unchecked, read_file, read_values
from raytrain.config.messages import ConfigError
from raytrain.config.predict import PredictConfig
from raytrain.config.section import Count, OneOrMany, Role, Section
from raytrain.config.source import Source
from raytrain.config.sweep import SweepConfig
from raytrain.config.train import CheckpointConfig, HookConfig, TrainConfig
from raytrain.config.values import Overrides, apply_overrides, resolve_paths
from raytrain.config.yaml_text import plain_data
from raytrain.errors import InputError
from raytrain.files import Location

Checked = TypeVar("Checked", bound=Section)


class Config(Section):
    """Everything that defines a run, with every path absolute.

    >>> Config.load("digits.yaml", ["train.epochs=3"]).train.epochs
    3
    """

    task: Annotated[str | type, Role.CLASS, WithJsonSchema({"type": "string"})]
    """`file.py:Class`, `module:Class` or a registered name; in Python also the class itself."""
    options: dict[str, Any] = {}
    """The task's own settings, as its `self.options`."""
    output: Annotated[str, Role.PATH, Role.FREE]
    """The run folder."""
    seed: Annotated[Count, Field(le=2**64 - 1)] = 0
    """Decides the starting weights, the order of the data and every random draw."""
    data: DataConfig
    """The records, and how they become batches."""
    train: TrainConfig = Field(default_factory=TrainConfig)
    """How long the model trains, and with which optimizer, precision and strategy."""
    predict: PredictConfig | None = None
    """Present, even as `{}`: validation also predicts for whole records, and scores each set."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """What is saved, and which epochs are averaged."""
    cluster: Annotated[ClusterConfig, Role.FREE] = Field(default_factory=ClusterConfig)
    """The workers and their devices."""
    hooks: Annotated[list[HookConfig], OneOrMany] = []
    """Hooks beside the default ones."""
    report: Annotated[bool, Role.FREE] = True
    """Write `report.html` at the end."""
    sweep: Annotated[SweepConfig | None, Role.FREE] = None
    """What `raytrain sweep` searches; `raytrain train` does not use it."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Overrides = ()) -> Self:
        """Read a YAML or JSON file. `overrides` are `key=value` texts, or a mapping from dotted keys to values."""
        return checked(cls, read_file(cls, path, overrides))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], overrides: Overrides = ()) -> Self:
        """Like `load`, with paths relative to the working directory."""
        return checked(cls, read_values(cls, values, overrides))

    @classmethod
    def of(cls, config: Config | Mapping[str, Any] | str | os.PathLike[str]) -> Config:
        """A checked Config of its own from a path, a mapping or a Config."""
        if isinstance(config, Config):
            return config.override({})
        return cls.from_dict(config) if isinstance(config, Mapping) else cls.load(config)

    def override(self, overrides: Overrides) -> Self:
        """A copy with some keys changed."""
        return checked(type(self), Unchecked(apply_overrides(type(self), _values(self), overrides), "config"))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as in a run's config.yaml. A class becomes a reference, any other object its type's name."""
        return plain_data(_values(self, stored=True))

    @property
    def criteria(self) -> list[Criterion]:
        """`checkpoint.best`, or its default."""
        return criteria_of(self.checkpoint.best, validated=bool(self.data.valid))

    @model_validator(mode="before")
    @classmethod
    def _absolute_paths(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        present = {key: value for key, value in values.items() if value is not None or key not in cls.headings()}
        return resolve_paths(cls, present, Location.of("."))

    @field_validator("output", mode="before")
    @classmethod
    def _absolute_output(cls, output: Any) -> Any:
        return str(Location.of(output)) if output and isinstance(output, str | os.PathLike) else output or None

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.train.exact and not (self.data.micro_batch_size or self.data.micro_batch_length):
            raise ValueError(
                "train.exact needs data.micro_batch_size or data.micro_batch_length, so that every worker count sums "
                "the same parts"
            )
        modes: dict[str, str] = {}
        for criterion in self.criteria:
            if not criterion.phase.training and not self.data.valid:
                raise ValueError(f"checkpoint.best: {criterion} needs data.valid; give one, or rank by train.loss:min")
            if modes.setdefault(criterion.name, criterion.mode) != criterion.mode:
                raise ValueError(f"checkpoint.best has {criterion.name} with both min and max; keep one")
        return self


def checked(schema: type[Checked], config: Unchecked) -> Checked:
    check_given(config.values, config.name)
    try:
        return schema.model_validate(config.values)
    except ValidationError as error:
        raise ConfigError.of(error, schema, config.name, config.layers) from None


def _values(value: Any, stored: bool = False) -> Any:
    """Like `model_dump`, but tables, datasets and classes stay the objects that they are."""
    if stored and isinstance(value, Source) and isinstance(value.path, list | tuple):
        try:
            check_values([value.path] * 3, "")  # leaves room for the other sets
        except InputError:
            return _values(value.model_copy(update={"path": "<list given in Python>"}))
    if isinstance(value, Section):
        return {key: _values(item, stored) for key, item in value}
    if type(value) is dict:
        return {key: _values(item, stored) for key, item in value.items()}
    return [_values(item, stored) for item in value] if type(value) is list else value
